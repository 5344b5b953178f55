"""Turns a routine's code into lines of assembly, with real registers and in their final order."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorkiln.compiler.kernels.routines.allocation import Allocation
from tensorkiln.compiler.kernels.routines.code import (
    Address,
    Block,
    Code,
    Instruction,
    Loop,
    Opcode,
    Register,
)
from tensorkiln.compiler.kernels.routines.instruction_sets import InstructionSet
from tensorkiln.compiler.kernels.routines.scheduling import Timed, scheduled
from tensorkiln.compiler.kernels.routines.spilling import Spilled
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

    def listing(self, code: Spilled) -> Listing:
        self._ranges, self._uses = code.live_ranges(), code.uses
        return self._listing(code.code)

    def _listing(self, code: Code) -> Listing:
        listing: Listing = []
        for part in code:
            if isinstance(part, Loop):
                listing.append(listings.Loop(part.turns, self._listing(part.body)))
                self.allocation.release(self._ranges.get(id(part), ()))
                continue
            self.allocation.enter(self._uses[id(part)], self._ranges.get(id(part), ()))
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

    def _lines(self, instruction: Instruction) -> tuple[Line, ...]:
        homes, address = self.allocation.homes, instruction.address
        operands = [
            homes.get(each) or min(each.allowed) if type(each) is Register else self._operand(each)
            for each in instruction.operands
        ]
        return _lines(
            self._instruction_set, instruction.opcode, address and address.base.argument, *operands
        )

    def _operand(self, operand: Any) -> Any:
        homes = self.allocation.homes
        if type(operand) is list:
            return tuple(homes.get(each) or min(each.allowed) for each in operand)
        return (homes[operand.base], *operand[1:]) if type(operand) is Address else operand


@functools.lru_cache(2**16)
def _lines(
    instruction_set: InstructionSet, opcode: Opcode, argument: int | None, *operands: Any
) -> tuple[Line, ...]:
    """An instruction with real registers. An address is a tuple of its fields."""
    if opcode is instruction_set.opcodes["mov"] and operands[0] == operands[1]:
        return ()
    texts, has_no_offset = list(operands), "*" in opcode.signature or "[{" in opcode.assembly
    for index, (role, kind) in enumerate(opcode.roles):
        if role == "@":
            base, offset, moves = operands[index]
            texts[index] = (
                base + "!" * bool(moves)
                if has_no_offset
                else instruction_set.address(base, offset, moves)
            )
        elif kind.endswith("*"):
            first, *others = operands[index]
            listed = (
                f"{first}-{others[-1]}" if kind == "s*" and others else ", ".join([first, *others])
            )
            texts[index] = (
                f"{{{listed}}}" if "@" in opcode.signature else ", ".join(operands[index])
            )
    text = opcode.assembly.format(*texts)
    if opcode.narrow and thumb_size(short := opcode.narrow.format(*texts)) < thumb_size(text):
        text = short
    return tuple(Line(each, argument) for each in text.splitlines())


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
