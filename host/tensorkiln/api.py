"""The Python interface. Each function does the earlier steps itself, cached.

Stages are imported where they are needed, so that talking to a board starts at once.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tensorkiln.bundle import MANIFEST, Bundle
from tensorkiln.cpus import can_run
from tensorkiln.errors import BoardError, InputError
from tensorkiln.model_file import ModelFile, PathLike
from tensorkiln.options import CompileKeywords, Options
from tensorkiln.rpc.device import DEFAULT_TIMEOUT, Device
from tensorkiln.rpc.ports import DEFAULT_BAUD
from tensorkiln.support.cache import cached, digest
from tensorkiln.support.folders import write_folder

if TYPE_CHECKING:
    from tensorkiln.boards import Board
    from tensorkiln.native import LoadedModel
    from tensorkiln.project.project import Project


class BuildKeywords(CompileKeywords, total=False):
    """The keywords of every function that builds firmware."""

    zephyr: bool  # implied where the board has no bare-metal port
    usb: bool | None  # under Zephyr, RPC over USB CDC ACM; by default as the board file says
    functions: Sequence[PathLike]  # C sources and headers, whose KILN_CALLs join the table
    profiled: bool  # with a timer on each layer, which `profile` reads


def compile(
    model: PathLike,
    cpu: str = "generic",
    *,
    output: PathLike | None = None,
    **keywords: Unpack[CompileKeywords],
) -> Bundle:
    """Compile a TFLite or ONNX file to C. The bundle is in `output`, or else in the cache.

    An `output` that ends in .tar is written in microTVM's Model Library Format.
    """
    is_archive = output is not None and Path(output).suffix == ".tar"
    if is_archive:
        keywords["microtvm"] = True
    file = ModelFile.read(model)
    options = Options.resolve(file, cpu, **keywords)

    def make(folder: Path) -> None:
        from tensorkiln.compiler.pipeline import compile_model

        write_folder(folder, compile_model(file, options))

    key = digest(options.bundle_id(file), options.hardware)
    bundle = Bundle.open(cached("bundles", key, make, f"Compiling {options.name} for {cpu}"))
    if output is not None and is_archive:
        from tensorkiln.microtvm import save_archive

        save_archive(bundle, Path(output))
    return bundle if output is None or is_archive else bundle.save(output)


def build(
    model: "PathLike | Bundle",
    board: PathLike,
    *,
    output: PathLike | None = None,
    zephyr: bool = False,
    usb: bool | None = None,
    functions: Sequence[PathLike] = (),
    profiled: bool = False,
    **keywords: Unpack[CompileKeywords],
) -> "Project":
    """Build RPC firmware from a model or a bundle. It is in `output`, or else in the cache."""
    from tensorkiln.project import fit
    from tensorkiln.project.application import Application, read_sources
    from tensorkiln.project.bare_metal import build_bare_metal
    from tensorkiln.project.zephyr import build_zephyr

    sources, target = read_sources(functions), _board(board, zephyr, usb)

    def around(bundle: Bundle) -> "Project":
        application = Application(bundle, target, sources, profiled)
        if target.bare_metal:
            return build_bare_metal(application, target.bare_metal)
        assert target.zephyr
        return build_zephyr(application, target.zephyr)

    if _is_compiled(model):
        project = around(_bundle(model, str(target.cpu), keywords))
    else:
        project = fit.fitted(
            lambda hardware: _bundle(model, str(target.cpu), keywords | {"hardware": hardware}),
            around,
            target,
            target.chip.overridden(keywords.get("hardware")),
        )
    return project if output is None else project.save(output)


def deploy(
    model: "PathLike | Bundle | Project",
    board: PathLike | None = None,
    *,
    port: str | None = None,
    baud: int | None = None,
    probe: str | None = None,
    runner: str | None = None,
    force: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    flash_timeout: float | None = None,
    **keywords: Unpack[BuildKeywords],
) -> Device:
    """Build, flash and connect. A board that runs this build is flashed only with `force`.

    An emulated board runs until the device is closed.
    """
    from tensorkiln.flash.deployment import Attachment, deploy_project

    attachment = Attachment(port, baud, probe, runner, timeout, flash_timeout)
    return deploy_project(as_project(model, board, keywords), attachment, force)


def connect(
    port: PathLike,
    baud: int = DEFAULT_BAUD,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    elf: PathLike | None = None,
) -> Device:
    """Talk to firmware that is already running. With its `elf`, a crash names the function.

    `timeout` is how long the board may be silent. A running inference is not silent.
    """
    return Device(os.fspath(port), baud, timeout=timeout, elf=elf)


def load(model: "PathLike | Bundle", **keywords: Unpack[CompileKeywords]) -> "LoadedModel":
    """The model's C, compiled for this machine, as a function on arrays."""
    from tensorkiln.native import LoadedModel

    return LoadedModel(_bundle(model, "generic", keywords))


def as_project(
    model: "PathLike | Bundle | Project", board: PathLike | None, keywords: BuildKeywords
) -> "Project":
    from tensorkiln.project.project import RECORD, Project

    if not isinstance(model, Bundle | Project) and Path(model, RECORD).is_file():
        model = Project.open(model)
    if not isinstance(model, Project):
        if board is None:
            raise InputError("say which board to use with --board; `kiln boards` lists them")
        return build(model, board, **keywords)
    if board is not None and not model.board.answers_to(board):
        raise InputError(f"{model.path} was built for {model.board.name}, not for {board}")
    if board is not None and Path(board).is_file() and not model.zephyr:
        from tensorkiln.boards import find_board

        as_built = find_board(board).model_dump(exclude={"zephyr"})
        if as_built != model.board.model_dump(exclude={"zephyr"}):
            raise InputError(f"{board} has changed since {model.path} was built; build it again")
    if any(
        value for key, value in keywords.items() if (key, bool(model.zephyr)) != ("zephyr", True)
    ):
        raise InputError(f"{model.path} is already built, so options for building do not apply")
    return model


def _board(name: PathLike, zephyr: bool, usb: bool | None) -> "Board":
    """The board with its CPU known, and with only the system that is to be built."""
    from tensorkiln.boards import find_board
    from tensorkiln.project.workspace import Workspace
    from tensorkiln.project.zephyr import survey_cpu

    board = find_board(name, or_zephyrs=zephyr or Workspace.exists())
    if board.bare_metal and not zephyr and not (board.zephyr and board.zephyr.board == name):
        if usb:
            raise InputError("RPC over USB needs --zephyr")
        return board.model_copy(update={"zephyr": None})
    if board.zephyr is None:
        raise BoardError(f"{board.name} has no [zephyr] table; give Zephyr's name for the board")
    settings = board.zephyr if usb is None else board.zephyr.model_copy(update={"usb": usb})
    cpu = board.cpu or survey_cpu(board)
    return board.model_copy(update={"bare_metal": None, "zephyr": settings, "cpu": cpu})


def _is_compiled(model: "PathLike | Bundle") -> bool:
    return isinstance(model, Bundle) or Path(model, MANIFEST).is_file()


def _bundle(model: "PathLike | Bundle", cpu: str, keywords: CompileKeywords) -> Bundle:
    if not isinstance(model, Bundle) and not _is_compiled(model):
        return compile(model, cpu, **keywords)
    bundle = model if isinstance(model, Bundle) else Bundle.open(model)
    if any(keywords.values()):
        raise InputError(f"{bundle.path} is already compiled, so compile options do not apply")
    if not can_run(cpu, bundle.manifest["cpu"]):
        raise InputError(f"{bundle.path} was compiled for {bundle.manifest['cpu']}, not for {cpu}")
    return bundle
