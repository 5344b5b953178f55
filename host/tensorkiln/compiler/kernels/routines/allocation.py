"""Gives each virtual register a real one, in one pass over the code in its final order.

When none is free, a value that lives across blocks moves to a stack slot, and the pass starts again.
"""

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence

from tensorkiln.compiler.kernels.routines.code import (
    Address,
    Block,
    Code,
    Instruction,
    Loop,
    Register,
    blocks_of,
)
from tensorkiln.compiler.kernels.routines.instruction_sets import STACK, InstructionSet, Writer


class OutOfRegistersError(Exception):
    def __init__(self, wanted: Register, live: dict[Register, str]) -> None:
        super().__init__(f"no register is free among {', '.join(sorted(wanted.allowed))}")
        self.wanted, self.live = wanted, live


def live_ranges(code: Code) -> dict[int, list[Register]]:
    """By the id of a block or a loop: the registers whose last use is in it.

    A value from before a loop is needed in every turn, so it lasts until the loop ends.
    """
    depths: dict[Register, int] = {}  # of the outermost loop that is open since it was first met
    ends: dict[Register, int] = {}

    def visit(parts: Code, loops: list[Loop]) -> None:
        depth = len(loops)
        for part in parts:
            if isinstance(part, Loop):
                visit(part.body, [*loops, part])
                depths.update((each, depth) for each, at in depths.items() if at > depth)
                continue
            for each in {each: None for i in part for each in (*i.reads, *i.writes)}:
                born = depths.setdefault(each, depth)
                ends[each] = id(loops[born] if born < depth else part)

    visit(code, [])
    ranges: dict[int, list[Register]] = {}
    for register, end in ends.items():
        ranges.setdefault(end, []).append(register)
    return ranges


class Allocation:
    def __init__(self, instruction_set: InstructionSet, incoming: Sequence[Register]) -> None:
        self._instruction_set = instruction_set
        self.homes = {each: min(each.allowed) for each in (*incoming, STACK)}
        self.holders = {home: each for each, home in self.homes.items()}
        self.used = set(self.holders)
        self._left: dict[Register, int] = {}  # uses in this block, of the values that end in it

    def enter(self, block: Block, ending: Iterable[Register]) -> None:
        uses = _uses(block)
        self._left = {each: uses[each] for each in ending if each is not STACK}

    def release(self, registers: Iterable[Register]) -> None:
        for each in registers:
            if each is not STACK:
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
        choices = _choices(self._instruction_set, register.allowed, register.prefers_low)
        if register.group:
            homes = self._run(register, [each for each in choices if each not in self.holders])
        else:
            home = next((each for each in choices if each not in self.holders), None)
            # In its first operand's place, a copy takes no instruction, and others are shorter.
            source = self.homes.get(instruction.reads[0]) if instruction.reads else None
            if (
                home
                and source in choices
                and source not in self.holders
                and not instruction.address
            ):
                is_copy = instruction.opcode is self._instruction_set.opcodes["mov"]
                ranks = (
                    _rank(self._instruction_set, each, register.prefers_low)
                    for each in (source, home)
                )
                home = source if operator.le(*(rank[is_copy:] for rank in ranks)) else home
            homes = [home] if home else []
        if not homes:
            raise OutOfRegistersError(register, {each: at for at, each in self.holders.items()})
        for each, home in zip(register.group or [register], homes, strict=True):
            self.homes[each], self.holders[home] = home, each
        self.used.update(homes)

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
def _rank(instruction_set: InstructionSet, home: str, prefers_low: bool) -> tuple[bool, int]:
    """Last come the registers that some instructions cannot do without."""
    demand = sum(home in instruction_set.classes.get(kind, ()) for kind in "ecc7")
    return (home in instruction_set.low) != prefers_low, demand


@functools.cache
def _choices(
    instruction_set: InstructionSet, allowed: frozenset[str], prefers_low: bool
) -> list[str]:
    homes = (each for each in instruction_set.order if each in allowed)
    return sorted(homes, key=lambda each: _rank(instruction_set, each, prefers_low))


def spill(
    code: Code, failure: OutOfRegistersError, slot: Address, instruction_set: InstructionSet
) -> bool:
    """Moves the value that is used least to the slot. Each block that uses it loads it once."""
    core = instruction_set.classes["r"]
    loadable = instruction_set.classes.get("l", core)
    blocks = [(block, runs, _uses(block)) for block, runs in blocks_of(code)]

    def is_movable(register: Register) -> bool:
        is_plain = register.allowed <= core and len(register.allowed & loadable) > 1
        return is_plain and not register.group and sum(register in u for *_, u in blocks) > 1

    def price(register: Register) -> tuple[float, bool, float]:
        runs = [(runs, uses[register]) for _, runs, uses in blocks if register in uses]
        is_in_the_way = failure.live[register] in failure.wanted.allowed
        return max(runs)[0], not is_in_the_way, sum(times * count for times, count in runs)

    movable = list(filter(is_movable, failure.live)) if failure.wanted.allowed <= core else []
    if not movable:
        return False
    victim = min(movable, key=price)
    for block, _, uses in blocks:
        if victim in uses:
            _through_slot(block, victim, slot, instruction_set)
    return True


def _uses(block: Block) -> Counter[Register]:
    return Counter([each for i in block for each in (*i.reads, *i.writes)])


def _through_slot(
    block: Block, victim: Register, slot: Address, instruction_set: InstructionSet
) -> None:
    local = Register(victim.allowed, victim.c_type, victim.argument, prefers_low=True)
    places = [index for index, each in enumerate(block) if victim in (*each.reads, *each.writes)]
    is_read = victim in block[places[0]].reads
    written = [index for index in places if victim in block[index].writes]
    for index in places:
        block[index] = block[index].renamed(victim, local)
    r = Writer(instruction_set, [])
    if written:
        r("str", local, slot)
        block.insert(written[-1] + 1, r.block.pop())
    if is_read:
        r("ldr", slot, to=local)
        block.insert(places[0], r.block.pop())
