"""Gives each virtual register a real one, in one pass over the code in its final order."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from tensorkiln.compiler.kernels.routines.code import Instruction, Register
from tensorkiln.compiler.kernels.routines.instruction_sets import STACK, InstructionSet


class OutOfRegistersError(Exception):
    def __init__(self, wanted: Register, live: dict[Register, str]) -> None:
        super().__init__(f"no register is free among {', '.join(sorted(wanted.allowed))}")
        self.wanted, self.live = wanted, live


class Allocation:
    def __init__(self, instruction_set: InstructionSet, incoming: Sequence[Register]) -> None:
        self._instruction_set = instruction_set
        self.homes = {each: min(each.allowed) for each in (*incoming, STACK)}
        self.holders = {home: each for each, home in self.homes.items()}
        self.used = set(self.holders)
        self._left: dict[Register, int] = {}  # uses in this block, of the values that end in it

    def enter(self, uses: Mapping[Register, int], ending: Iterable[Register]) -> None:
        self._left = {each: uses[each] for each in ending}

    def release(self, registers: Iterable[Register]) -> None:
        for each in registers:
            del self.holders[self.homes[each]]

    def place(self, instruction: Instruction) -> None:
        """Its results may take the registers of the operands that it is the last to read."""
        is_early = instruction.opcode.roles[0][0] == "&"
        if not is_early:
            self._count(instruction.reads)
        for each in instruction.writes:
            if each not in self.homes:
                self._assign(each, instruction)
        self._count(instruction.reads + instruction.writes if is_early else instruction.writes)

    def has_room(self, instructions: Sequence[Instruction]) -> bool:
        """Whether these would find registers in this order."""
        born = [each for each in instructions[0].writes if each not in self.homes]
        if not born:
            return True
        bank = _bank(self._instruction_set, born[0].allowed)
        free, left, met = len(bank - self.holders.keys()), dict[Register, int](), set[Register]()
        for instruction in instructions:
            if free > len(instructions) + len(born[0].group):
                return True
            for each in (*instruction.reads, *instruction.writes):
                if each.allowed <= bank:
                    if each not in self.homes and each not in met:
                        met.update(each.group or [each])
                        if (free := free - max(len(each.group), 1)) < 0:
                            return False
                    left[each] = left.get(each, self._left.get(each, 0)) - 1
                    free += left[each] == 0
        return True

    def _count(self, registers: list[Register]) -> None:
        left = self._left
        for each in registers:
            if each in left:
                left[each] -= 1
                if not left[each]:
                    del self.holders[self.homes[each]]

    def _assign(self, register: Register, instruction: Instruction) -> None:
        ranks = _ranks(self._instruction_set, register.allowed, register.prefers_low)
        holders = self.holders
        if register.group:
            homes = self._run(register, [each for each in ranks if each not in holders])
        else:
            homes = [each for each in ranks if each not in holders][:1]
            # In its first operand's place, a copy takes no instruction, and others are shorter.
            source = self.homes.get(instruction.reads[0]) if instruction.reads else None
            if source in ranks and source not in holders and not instruction.address:
                is_copy = instruction.opcode is self._instruction_set.opcodes["mov"]
                homes = [source] if ranks[source][is_copy:] <= ranks[homes[0]][is_copy:] else homes
        if not homes:
            raise OutOfRegistersError(register, {each: at for at, each in holders.items()})
        for each, home in zip(register.group or [register], homes, strict=True):
            self.homes[each], holders[home] = home, each
            self.used.add(home)

    def _run(self, register: Register, free: list[str]) -> list[str]:
        """For its group. Those of the FPU must also be neighbours."""
        order, count = self._instruction_set.order, len(register.group)
        if register.c_type != "float":
            return sorted(free[:count], key=order.index) if len(free) >= count else []
        runs = (list(order[order.index(first) :][:count]) for first in free)
        return next((run for run in runs if len(run) == count and {*run} <= {*free}), [])


@functools.cache
def _bank(instruction_set: InstructionSet, allowed: frozenset[str]) -> frozenset[str]:
    return max((each for each in instruction_set.classes.values() if allowed <= each), key=len)


@functools.cache
def _ranks(
    instruction_set: InstructionSet, allowed: frozenset[str], prefers_low: bool
) -> dict[str, tuple[bool, int]]:
    """The best first, and last those that some instructions cannot do without."""

    def rank(home: str) -> tuple[bool, int]:
        demand = sum(home in instruction_set.classes.get(kind, ()) for kind in "ecc7")
        return (home in instruction_set.low) != prefers_low, demand

    homes = sorted((each for each in instruction_set.order if each in allowed), key=rank)
    return {home: rank(home) for home in homes}
