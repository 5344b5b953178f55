"""Where control can go from each instruction of a linked image, on Arm and on RISC-V."""

import bisect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.machine.disassembly import Line
from tensorkiln.machine.instructions import FLAGS, Kind, Use

_TARGET = re.compile(r"([0-9a-f]+) <")
_RISCV_BRANCH = r"b(eq|ne|lt|ge|gt|le)[uz]?$"


class UnboundedError(Exception):
    """Nothing bounds the time of this code. The argument says why."""


class Function(NamedTuple):
    start: int
    end: int
    name: str


@dataclass(frozen=True)
class Ways:
    """The ways on from an instruction."""

    goes_on: bool = True  # to the next one
    jumps: Sequence[int] = ()
    call: int | None = None
    returns: bool = False


class Flow:
    """`read` gives so many bytes of the image at an address, or fewer where it ends."""

    def __init__(
        self,
        lines: Mapping[int, Line],
        functions: Sequence[Function],
        read: Callable[[int, int], bytes],
        is_riscv: bool,
    ) -> None:
        self.lines = {at: line for at, line in lines.items() if not line.is_a(r"\.")}
        self.functions, self._read, self._is_riscv = sorted(functions), read, is_riscv
        self._starts = [each.start for each in self.functions]

    def function_at(self, address: int) -> Function:
        return self.functions[bisect.bisect_right(self._starts, address) - 1]

    def lines_of(self, function: Function) -> list[Line]:
        return [self.lines[at] for at in range(function.start, function.end, 2) if at in self.lines]

    def callees(self, function: Function) -> set[Function]:
        """The others that it calls or jumps into by name."""
        jumps = (line for line in self.lines_of(function) if line.is_a("c?b|j"))
        targets = (_target(line) for line in jumps if _TARGET.search(line.operands))
        return set(map(self.function_at, targets)) - {function}

    def straight_on(self, start: int) -> Iterator[int]:
        """The addresses that are sure to follow, up to the first choice or call."""
        at, passed = start, {start}
        while (line := self.lines.get(at)) and not line.is_a("blx|jalr"):
            ways = self.ways(line)
            following = [*ways.jumps, *[at + line.size] * ways.goes_on]
            if ways.returns or ways.call or len(following) != 1 or following[0] in passed:
                return
            passed.add(at := following[0])
            yield at

    def ways(self, line: Line) -> Ways:
        return self._riscv_ways(line) if self._is_riscv else self._arm_ways(line)

    def _arm_ways(self, line: Line) -> Ways:
        this = line.instruction
        is_conditional = (FLAGS, Use.OPERAND) in this.reads
        if this.name in ("b", "cbz", "cbnz", "le", "letp", "wls", "wlstp"):
            return Ways(is_conditional or this.name != "b", [_target(line)])
        if this.name == "bl":
            target, function = _target(line), self.function_at(line.address)
            # Thumb-1 has no other jump that reaches across a long function.
            is_jump = not is_conditional and function.start < target < function.end
            return Ways(False, [target]) if is_jump else Ways(is_conditional, call=target)
        if this.name == "blx":
            raise UnboundedError(f"{self.function_at(line.address).name} calls through a pointer")
        if this.name in ("tbb", "tbh"):
            return Ways(False, list(self._offsets(line, 1 if this.name == "tbb" else 2)))
        if "pc" in this.writes and ("sp", Use.ADDRESS) in this.reads:
            return Ways(is_conditional, returns=True)
        if this.name == "bx":
            return Ways(is_conditional, returns=True)
        return Ways(is_conditional, self._tabled(line)) if "pc" in this.writes else Ways()

    def _riscv_ways(self, line: Line) -> Ways:
        if line.is_a(_RISCV_BRANCH):
            return Ways(True, [_target(line)])
        if line.mnemonic == "ret" or (line.mnemonic, line.operands) == ("jr", "t0"):
            return Ways(False, returns=True)
        if line.mnemonic in ("j", "jr"):
            is_direct = _TARGET.search(line.operands)
            return Ways(False, [_target(line)] if is_direct else self._tabled(line))
        if line.mnemonic in ("jal", "jalr"):
            if not _TARGET.search(line.operands):
                name = self.function_at(line.address).name
                raise UnboundedError(f"{name} calls through a pointer")
            return Ways(False, call=_target(line))
        return Ways()

    def _offsets(self, line: Line, size: int) -> Iterator[int]:
        """Of a table branch, whose table lies between it and the next instruction."""
        start = at = line.address + line.size
        while at not in self.lines:
            if (target := start + 2 * self._number(at, size)) in self.lines:
                yield target
            at += size

    def _tabled(self, jump: Line) -> list[int]:
        """The places in its function that are listed by any table to which the function points."""
        function = self.function_at(jump.address)
        tables = {-(-(jump.address + jump.size) // 4) * 4}
        for line in self.lines_of(function):
            if (pool := literal(line)) is not None:
                tables.add(self._number(pool, 4))
            elif "#" in line.operands and _TARGET.search(line.operands):
                tables.add(_target(line))
        targets = set()
        for table in tables:
            for origin in 0, table:  # an entry is an address, or an offset from the table
                at = table
                while (target := (origin + self._number(at, 4)) % 2**32 & ~1) in self.lines:
                    if not function.start < target < function.end or target == table:
                        break
                    targets.add(target)
                    at += 4
        if not targets:
            raise UnboundedError(f"{function.name} jumps through a pointer")
        return sorted(targets)

    def _number(self, address: int, size: int) -> int:
        return int.from_bytes(self._read(address, size), "little")


def is_load(line: Line) -> bool:
    return line.instruction.kind in (Kind.LOAD, Kind.LOAD_MULTIPLE, Kind.VECTOR_LOAD)


def literal(line: Line) -> int | None:
    """The address of the constant, if it loads one from beside the code."""
    found = re.search(r"\[pc(?:, #(-?\d+))?\]", line.operands)
    return (line.address + 4) // 4 * 4 + int(found[1] or 0) if found else None


def _target(line: Line) -> int:
    return int(_TARGET.findall(line.operands)[-1], 16)
