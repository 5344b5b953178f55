"""What all pipelines share: instructions issue in order, once their operands and units are free."""

from collections.abc import Hashable, Iterable, Mapping
from typing import ClassVar, NamedTuple

from tensorkiln.machine.instructions import Instruction, Use

_PAIRED = -1  # the cycle of the instruction before


class Facts(NamedTuple):
    """What only a run tells of an instruction. The defaults are the cheap case."""

    is_taken: bool = False  # it jumps
    is_mispredicted: bool = False
    straddles: bool = False  # it lies in two words of memory
    runs_from_flash: bool = False
    reads_flash: bool = False
    misalignment: int = 0  # of an access that is not aligned: its address's last two bits
    bank: int = 0  # bit 2 of that address


def split_accesses(this: Instruction, facts: Facts) -> int:
    """How many more aligned accesses a 32-bit bus makes of an unaligned one."""
    return bool(facts.misalignment) + (this.name in ("ldr", "str") and facts.misalignment % 2)


class InstructionTiming(NamedTuple):
    """Of one instruction. Latencies count from its last cycle: with 1, the next need not wait."""

    cycles: int = 1
    latency: int = 1
    latencies: Mapping[Use, int] = {}  # where they differ
    holds: Mapping[str, int] = {}  # the units that it needs, and for how many cycles
    blocks: Mapping[str, int] = {}  # the units that it does not need, but keeps from others
    needs: tuple[str, ...] = ()  # the units that must be free, though it does not hold them


class Scoreboard:
    """The cycle from which each result and each unit is free. The next cycle is 0."""

    def __init__(self, busy: Iterable[tuple[Hashable, int]], history: Hashable) -> None:
        self.busy = dict(busy)
        self.history = history  # whatever else a core's rules remember

    def earliest(self, this: Instruction, timing: InstructionTiming, may_pair: bool = False) -> int:
        needed = (*this.reads, *timing.holds, *timing.needs)
        return max([_PAIRED * may_pair, *(self.busy.get(each, _PAIRED) for each in needed)])

    def issue(self, this: Instruction, timing: InstructionTiming, start: int) -> int:
        """Returns the cycles that pass."""
        last = start + timing.cycles - 1
        for register in this.writes:
            for use in Use:
                self.busy[register, use] = last + timing.latencies.get(use, timing.latency)
        for use in Use if this.moved_base else ():
            self.busy[this.moved_base, use] = start + 1
        for unit, cycles in (*timing.holds.items(), *timing.blocks.items()):
            self.busy[unit] = max(start + cycles, self.busy.get(unit, _PAIRED))
        return last + 1


class Pipeline:
    """A core's rules, as an automaton that remembers each step that it has worked out.

    Its states are numbers, and 0 is the one in which nothing is under way.
    """

    name: ClassVar[str]  # of the core whose rules these are
    unit: ClassVar[str] = "modelled cycles"
    width: ClassVar[int] = 1  # instructions that can issue in one cycle
    predicts_branches: ClassVar[bool] = False
    has_banks: ClassVar[bool] = False
    minds_alignment: ClassVar[bool] = False  # of data
    minds_straddling: ClassVar[bool] = False  # of code
    gains_from_order: ClassVar[bool] = False  # beyond having its loads together

    def __init__(self) -> None:
        self._states: list[tuple[frozenset[tuple[Hashable, int]], Hashable]] = [(frozenset(), None)]
        self._numbers = {self._states[0]: 0}
        self._steps: dict[tuple[int, Instruction, Facts], tuple[int, int]] = {}

    def issue(self, board: Scoreboard, this: Instruction, facts: Facts) -> int:
        """Returns the cycles that the instruction adds: 0 if it pairs, and more if it stalls."""
        raise NotImplementedError

    def can_be_second(self, this: Instruction) -> bool:
        """Of a pair. A scheduler must give the others the first slot."""
        return True

    def step(self, state: int, this: Instruction, facts: Facts) -> tuple[int, int]:
        """The cycles that the instruction adds, and the state after it."""
        if (known := self._steps.get((state, this, facts))) is None:
            board = Scoreboard(*self._states[state])
            cycles = self.issue(board, this, facts)
            floor = cycles - (self.width > 1)
            busy = frozenset((key, at - cycles) for key, at in board.busy.items() if at > floor)
            number = self._numbers.setdefault((busy, board.history), len(self._states))
            if number == len(self._states):
                self._states.append((busy, board.history))
            known = self._steps[state, this, facts] = cycles, number
        return known

    def run(self, code: Iterable[tuple[Instruction, Facts]], state: int = 0) -> tuple[int, int]:
        total = 0
        for this, facts in code:
            cycles, state = self.step(state, this, facts)
            total += cycles
        return total, state
