"""Turns a crash report into words."""

import signal
from collections.abc import Callable
from pathlib import Path

from tensorkiln.errors import CpuFaultError
from tensorkiln.rpc.frames import Message

_CFSR_BITS = {
    0: "instruction fetch from protected memory",
    1: "access to protected memory",
    4: "stack overflow",
    8: "bus error on an instruction fetch",
    9: "bus error on a data access",
    10: "bus error on an earlier write",
    12: "stack overflow",
    16: "undefined instruction",
    17: "jump to an address that is not Thumb code",
    18: "invalid return from an exception",
    19: "floating point with the FPU off",
    20: "stack overflow",
    24: "unaligned access",
    25: "division by zero",
}
_MCAUSES = {
    0: "misaligned instruction",
    1: "bus error on an instruction fetch",
    2: "illegal instruction",
    3: "breakpoint",
    4: "misaligned load",
    5: "bus error on a load",
    6: "misaligned store",
    7: "bus error on a store",
}
_ZEPHYR_REASONS = {
    0: "CPU exception",
    1: "spurious interrupt",
    2: "stack overflow",
    3: "kernel oops",
    4: "kernel panic",
    # The remaining causes are Arm's.
    17: "stack overflow",
    19: "access to protected memory",
    20: "instruction fetch from protected memory",
    25: "bus error on a data access",
    26: "bus error on an earlier write",
    27: "bus error on an instruction fetch",
    30: "division by zero",
    31: "unaligned access",
    32: "stack overflow",
    33: "floating point with the FPU off",
    35: "jump to an address that is not Thumb code",
    36: "undefined instruction",
}


def _cortex_m(status: int) -> str:
    causes = dict.fromkeys(text for bit, text in _CFSR_BITS.items() if status >> bit & 1)
    return ", ".join(causes) or "hard fault"


_DECODERS: dict[int, Callable[[int], str | None]] = {
    1: _cortex_m,
    2: _MCAUSES.get,
    3: lambda number: signal.strsignal(number) if number in signal.valid_signals() else None,
    4: _ZEPHYR_REASONS.get,
}


def fault_error(report: Message, elf: Path | None) -> CpuFaultError:
    code, low, high = (*report.words, 0, 0, 0)[:3]
    pc, decode = high << 32 | low, _DECODERS.get(report.code)
    cause = (decode(code) if decode else None) or f"fault {code:#x}"
    return CpuFaultError(cause, pc, function_at(elf, pc) if elf and pc else None)


def function_at(elf: Path, address: int) -> str | None:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    try:
        with elf.open("rb") as stream:
            table = ELFFile(stream).get_section_by_name(".symtab")
            for symbol in table.iter_symbols() if isinstance(table, SymbolTableSection) else ():
                start = symbol["st_value"] & ~1  # the low bit marks Thumb code
                is_function = symbol["st_info"]["type"] == "STT_FUNC"
                if is_function and start <= address < start + symbol["st_size"]:
                    return str(symbol.name)
    except (OSError, ELFError):
        pass  # the crash is still reported, without the function's name
    return None
