"""Gets from a command's options to a connected device."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from tensorkiln import api
from tensorkiln.bundle import MANIFEST, Bundle
from tensorkiln.cli.report import note
from tensorkiln.errors import InputError, WrongBuildError
from tensorkiln.model_file import ModelFile
from tensorkiln.options import CompileKeywords, Options
from tensorkiln.rpc.device import Device
from tensorkiln.rpc.ports import DEFAULT_BAUD


def compile_keywords(options: Namespace) -> CompileKeywords:
    return {
        "name": options.name,
        "shapes": dict(options.shape or []),
        "weights": options.weights,
        "microtvm": options.microtvm,
        "optimize": options.optimize,
        "ram_limit": options.ram_limit,
        "tuning": options.tuning,
        "hardware": dict(options.hardware or []),
        "keep_dead_channels": options.keep_dead_channels,
    }


def build_keywords(options: Namespace) -> dict[str, Any]:
    building = {name: getattr(options, name) for name in ("zephyr", "usb", "functions")}
    return {**compile_keywords(options), **building}


def deploy_keywords(options: Namespace) -> dict[str, Any]:
    names = ("port", "baud", "probe", "runner", "force", "timeout", "flash_timeout")
    return {name: getattr(options, name) for name in names} | build_keywords(options)


def deploy(options: Namespace, model: Path | None = None) -> Device:
    return api.deploy(model or options.model, options.board, **deploy_keywords(options))


def open_device(options: Namespace) -> Device:
    """A port alone means firmware that is running. With a board as well, it may be flashed."""
    if options.model and (not options.port or options.board or options.runner):
        return deploy(options)
    if not options.port:
        raise InputError("give a MODEL and a --board, or the --port of running firmware")
    elf = Path(options.model or "", "firmware.elf")
    device = api.connect(
        options.port,
        options.baud or DEFAULT_BAUD,
        timeout=options.timeout,
        elf=elf if options.model and elf.is_file() else None,
    )
    try:
        if options.board and Path(options.board).name.removesuffix(".toml") != device.info.board:
            note(f"kiln: warning: {device.port} is not a {options.board}: it runs {device.info}")
        if options.model:
            _check_build(device, options)
    except BaseException:
        device.close()
        raise
    return device


def _check_build(device: Device, options: Namespace) -> None:
    """Another model is an error. The same model, built otherwise, is worth a warning."""
    source, info = Path(options.model), device.info
    if source.is_dir():
        from tensorkiln.project.project import Project

        project = None if (source / MANIFEST).exists() else Project.open(source)
        manifest = (project.bundle if project else Bundle.open(source)).manifest
        model_id = manifest["model_id"]
        is_same = project.build_id == info.build_id if project else manifest["id"] == info.bundle_id
    else:
        file = ModelFile.read(source)
        wanted = Options.resolve(file, info.cpu, **compile_keywords(options))
        model_id, is_same = file.id, wanted.bundle_id(file) == info.bundle_id
    if model_id != info.model_id:
        raise WrongBuildError(
            f"{device.port} runs a different build, {info}, whose model is not {source}. "
            "Flash it, or leave MODEL out to use what is there."
        )
    if not is_same:
        note(f"kiln: warning: {device.port} runs a different build of this model: {info}")
