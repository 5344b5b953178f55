"""What `kiln inspect` says about a model."""

from typing import Any

from tensorkiln import api
from tensorkiln.boards import Board, find_board, shipped_boards
from tensorkiln.bundle import Bundle
from tensorkiln.options import CompileKeywords

# Round figures for all but the arena and the parameters, since nothing is built here.
_BARE_METAL_RAM, _ZEPHYR_RAM = 2048, 8192
_BARE_METAL_FLASH, _ZEPHYR_FLASH, _FLASH_A_FUNCTION = 6144, 24576, 1536


def describe_model(model: str, cpu: str, keywords: CompileKeywords) -> tuple[str, dict[str, Any]]:
    bundle, boards = api.compile(model, cpu, **keywords), list(map(find_board, shipped_boards()))
    fits = {board.name: _fits(bundle, board) for board in boards}
    least = bundle
    if not all(fits.values()):
        least = api.compile(model, cpu, **keywords | {"optimize": "ram"})
        fits = {board.name: fits[board.name] or _fits(least, board) for board in boards}

    layers = bundle.manifest["layers"]
    multiply_adds = sum(layer["multiply_adds"] for layer in layers)
    row = "{:>13}  {:>12}  {:>10}  {}".format
    lines = [
        f"{bundle.name}, compiled for {cpu}",
        *(
            f"  {kind:<6} {spec}{_scale(spec.to_json())}"
            for kind, specs in _ends(bundle)
            for spec in specs
        ),
        "",
        row("multiply-adds", "weight bytes", "live RAM", "layer"),
        *(
            row(
                *(f"{layer[key]:,}" for key in ("multiply_adds", "parameter_bytes", "live_bytes")),
                layer["name"],
            )
            for layer in layers
        ),
        row(
            f"{multiply_adds:,}", f"{bundle.parameter_bytes:,}", f"{bundle.arena_bytes:,}", "in all"
        ),
        "",
        "The arena is {arena_bytes:,} bytes, {state_bytes:,} of them state.".format(
            **bundle.manifest
        ),
        *[f"With --optimize ram it is {least.arena_bytes:,}."] * (least is not bundle),
        f"It should fit: {', '.join(name for name in fits if fits[name])}",
        f"It is too large for: {', '.join(name for name in fits if not fits[name]) or 'none'}",
        "That is an estimate; `kiln build` gives the exact sizes.",
    ]
    totals = {"multiply_adds": multiply_adds, "parameter_bytes": bundle.parameter_bytes}
    return "\n".join(lines), bundle.manifest | totals | {"fits": fits}


def _ends(bundle: Bundle) -> list[tuple[str, Any]]:
    return [("input", bundle.inputs), ("output", bundle.outputs)]


def _scale(tensor: dict[str, Any]) -> str:
    return (
        ", scale {scale:.6g}, zero point {zero_point}".format(**tensor) if "scale" in tensor else ""
    )


def _fits(bundle: Bundle, board: Board) -> bool:
    if not (board.flash and board.ram):
        return True
    ram, flash = _ZEPHYR_RAM, _ZEPHYR_FLASH
    if board.bare_metal:
        ram, flash = _BARE_METAL_RAM, _BARE_METAL_FLASH
    flash += _FLASH_A_FUNCTION * len({layer["function"] for layer in bundle.manifest["layers"]})
    room = board.parameters.bytes if board.parameters else board.flash.bytes - flash
    return bundle.arena_bytes + ram <= board.ram.bytes and bundle.parameter_bytes <= room
