"""Turns a routine's code into lines of assembly, with real registers and in their final order."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorkiln.compiler.kernels.routines.allocation import Allocation, live_ranges
from tensorkiln.compiler.kernels.routines.code import (
    Address,
    Block,
    Code,
    Instruction,
    Loop,
    Register,
)
from tensorkiln.compiler.kernels.routines.instruction_sets import InstructionSet
from tensorkiln.compiler.kernels.routines.scheduling import Timed, scheduled
from tensorkiln.machine import Machine, listings
from tensorkiln.machine.encodings import thumb_size, widened
from tensorkiln.machine.listings import Line, Listing

AS_WRITTEN, OLDEST_FIRST, BUSIEST_FIRST = range(3)


class Assembler:
    """`flash` are the arguments that are taken to point there while it is scheduled."""

    def __init__(
        self,
        instruction_set: InstructionSet,
        incoming: Sequence[Register],
        machine: Machine,
        order: int,
        flash: frozenset[int],
    ) -> None:
        self._instruction_set, self._machine = instruction_set, machine
        self._order, self._flash, self._state = order, flash, 0
        self.allocation = Allocation(instruction_set, incoming)

    def listing(self, code: Code) -> Listing:
        self._ranges = live_ranges(code)
        return self._listing(code)

    def _listing(self, code: Code) -> Listing:
        listing: Listing = []
        for part in code:
            if isinstance(part, Loop):
                listing.append(listings.Loop(part.turns, self._listing(part.body)))
                self.allocation.release(self._ranges.get(id(part), ()))
                continue
            self.allocation.enter(part, self._ranges.get(id(part), ()))
            for instruction in self._ordered(part):
                self.allocation.place(instruction)
                listing += (lines := self._lines(instruction))
                for line in lines if self._order else ():
                    self._state = self._machine.pipeline.step(self._state, *self._timing(line))[1]
        return listing

    def _ordered(self, block: Block) -> Iterable[Instruction]:
        if self._order == AS_WRITTEN:
            return block
        pipeline, is_busiest = self._machine.pipeline, self._order == BUSIEST_FIRST
        return scheduled(
            block, self.allocation, pipeline, self._timed, lambda: self._state, is_busiest
        )

    def _timed(self, instruction: Instruction) -> Timed:
        """Before its results have registers, on which its start does not depend."""
        lines = [each for each in self._lines(instruction) if each.text != "vpst"]
        return self._timing(lines[0] if lines else Line("nop"))

    def _timing(self, line: Line) -> Timed:
        return self._machine.timing(line, self._flash)

    def _lines(self, instruction: Instruction) -> list[Line]:
        opcode, operands = instruction.opcode, list(map(self._operand, instruction.operands))
        address = instruction.address
        if address and (type(instruction.operands[0]) is list or "[{" in opcode.assembly):
            operands[1] = self._operand(address.base) + "!" * bool(address.moves)
        if opcode is self._instruction_set.opcodes["mov"] and operands[0] == operands[1]:
            return []
        text = opcode.assembly.format(*operands)
        if opcode.narrow and thumb_size(short := opcode.narrow.format(*operands)) < thumb_size(
            text
        ):
            text = short
        return [Line(each, address and address.base.argument) for each in text.splitlines()]

    def _operand(self, operand: Any) -> Any:
        kind = type(operand)
        if kind is Register:
            return self.allocation.homes.get(operand) or min(operand.allowed)
        if kind is Address:
            return self._instruction_set.address(self._operand(operand.base), operand)
        if kind is not list:
            return operand
        names = list(map(self._operand, operand))
        return (
            f"{{{names[0]}-{names[-1]}}}"
            if names[0][0] == "s" and names[1:]
            else f"{{{', '.join(names)}}}"
        )


def aligned(listing: Listing, everywhere: bool) -> Listing:
    """Widens 16-bit instructions so that each loop starts on a word, and with `everywhere` also so
    that no 32-bit instruction in a loop lies in two."""
    address = 0

    def visit(parts: Listing, is_in_loop: bool) -> Listing:
        nonlocal address
        result: Listing = []
        for part in parts:
            is_loop = isinstance(part, listings.Loop)
            size = 0 if isinstance(part, listings.Loop) else part.size
            if address % 4 and (is_loop or (size == 4 and is_in_loop and everywhere)):
                address += _widen_last(result)
            result.append(
                listings.Loop(part.turns, visit(part.body, True))
                if isinstance(part, listings.Loop)
                else part
            )
            address += size
        return result

    return visit(listing, False)


def _widen_last(parts: Listing) -> int:
    """The last 16-bit instruction since any loop, if it has a longer form. Returns the growth."""
    for index, part in reversed(list(enumerate(parts))):
        if isinstance(part, listings.Loop):
            break
        if part.size == 2 and (text := widened(part.text)):
            parts[index] = part._replace(text=text)
            return 2
    return 0


def texts(listing: Listing, depth: int = 1) -> Iterator[str]:
    for part in listing:
        if isinstance(part, listings.Loop):
            yield f"{depth}:"
            yield from texts(part.body, depth + 1)
        else:
            yield part.text
