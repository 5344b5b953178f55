"""What `kiln doctor` finds, and the command that fixes each gap."""

import os
import platform
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from serial.tools.list_ports import comports

from tensorkiln.boards import Board, find_board, shipped_boards
from tensorkiln.errors import BuildError, KilnError
from tensorkiln.project.workspace import Workspace
from tensorkiln.rpc.ports import PERMISSION_FIX
from tensorkiln.support import extras
from tensorkiln.support.cache import cache_root
from tensorkiln.support.tools import INSTALL, locate, run_tool

_EXTRAS = {
    "verify": ("tflite_micro", "ai_edge_litert", "onnxruntime"),
    "quantize": ("ai_edge_quantizer", "onnxruntime"),
}
_ZEPHYR_FIX = "west init zephyrproject && cd zephyrproject && west update, then set ZEPHYR_BASE"


@dataclass(frozen=True)
class Finding:
    name: str
    found: str = ""
    fix: str = ""  # if anything is wrong


def examine() -> tuple[str, dict[str, Any]]:
    tools = [*map(_tool, INSTALL), _zephyr(), *map(_extra, _EXTRAS)]
    fixes = {tool.name: tool.fix for tool in tools}
    sections = {
        "tools": tools,
        "boards": [_board(find_board(name), fixes) for name in shipped_boards()],
        "ports": [_port(port.device, port.description) for port in sorted(comports())],
    }
    lines = [f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    for title, findings in sections.items():
        lines += ["", title.capitalize() if findings else f"No serial {title} are attached."]
        for each in findings:
            lines.append(f"  {'no ' if each.fix else 'yes'}  {each.name:<24} {each.found}".rstrip())
            if each.fix:
                lines.append(f"       fix: {each.fix}")
    lines += ["", f"The cache is in {cache_root()}"]
    fields = {
        title: [asdict(each) | {"usable": not each.fix} for each in findings]
        for title, findings in sections.items()
    }
    return "\n".join(lines), fields


def _tool(name: str) -> Finding:
    if not (path := locate(name)):
        return Finding(name, "not found", INSTALL[name])
    try:
        version = run_tool([path, "--version"], BuildError, timeout=30).partition("\n")[0]
        if name.endswith("cc"):
            library = ["--specs=picolibc.specs"] if name.startswith("riscv") else []
            run_tool([path, *library, "-E", "-include", "string.h", "-xc", os.devnull], BuildError)
    except (BuildError, OSError):
        return Finding(name, "found, but it does not run, or has no C library", INSTALL[name])
    return Finding(name, version[:70])


def _zephyr() -> Finding:
    try:
        return Finding("Zephyr", Workspace.find().release)
    except KilnError as error:
        if Workspace.exists():
            return Finding("Zephyr", "not usable", str(error))
        return Finding("Zephyr", "not found", _ZEPHYR_FIX)


def _extra(name: str) -> Finding:
    if missing := extras.missing(*_EXTRAS[name]):
        return Finding(f"kiln {name}", f"lacks {', '.join(missing)}", extras.install_command(name))
    return Finding(f"kiln {name}", ", ".join(_EXTRAS[name]))


def _board(board: Board, fixes: dict[str, str]) -> Finding:
    needs = ["cmake", "ninja"]
    needs += [board.bare_metal.compiler] if board.bare_metal else ["west", "Zephyr"]
    needs += board.emulator.command[:1] if board.emulator else []
    needs += [runner] if (runner := board.programming.runner) in fixes else []
    gaps = [need for need in needs if fixes[str(need)]]
    return Finding(
        board.name,
        f"needs {', '.join(map(str, gaps))}" if gaps else "",
        "; ".join(dict.fromkeys(fixes[str(gap)] for gap in gaps)),
    )


def _port(device: str, description: str) -> Finding:
    is_denied = Path(device).exists() and not os.access(device, os.R_OK | os.W_OK)
    return Finding(
        device, "not permitted" if is_denied else description, PERMISSION_FIX * is_denied
    )
