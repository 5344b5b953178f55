"""Cortex-M3 and M4: three stages, in which a load's second cycle can hide under the next access."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from tensorkiln.machine.instructions import Instruction, Kind, Use
from tensorkiln.machine.pipeline import (
    Facts,
    InstructionTiming,
    Pipeline,
    Scoreboard,
    split_accesses,
)

_REFILL = 2  # after a jump
_TIMINGS = {
    Kind.DIVIDE: InstructionTiming(7),
    Kind.FLOAT: InstructionTiming(1, latency=2),
    Kind.FLOAT_MULTIPLY_ADD: InstructionTiming(3, latency=2, latencies={Use.ACCUMULATOR: 1}),
    Kind.FLOAT_DIVIDE: InstructionTiming(14, latency=2),
}


class _History(NamedTuple):
    loaded: tuple[str, ...] | None = None  # by the instruction before, if that was a single load
    read_flash: bool = False
    has_jumped: bool = False
    straddlers: int | None = None  # in a row, since an instruction of several cycles


class CortexM4(Pipeline):
    name = "cortex-m4"
    minds_alignment = minds_straddling = True
    _slow_multiplies: ClassVar[Mapping[str, int]] = {}

    def issue(self, board: Scoreboard, this: Instruction, facts: Facts) -> int:
        before = board.history or _History()
        assert isinstance(before, _History)
        timing = _TIMINGS.get(this.kind, InstructionTiming(self._slow_multiplies.get(this.name, 1)))
        if this.words or this.kind is Kind.LOAD:
            timing = InstructionTiming(_transfer_cycles(this, facts, before))
        if this.name.startswith("vcmp"):
            timing = InstructionTiming()
        cycles = board.issue(this, timing, board.earliest(this, timing))

        # Code is fetched by the word, so an instruction in two words can find the buffer empty.
        straddlers = None
        if facts.straddles and before.straddlers is not None:
            straddlers = before.straddlers + 1
        is_late = (
            self.minds_straddling and facts.straddles and (before.has_jumped or straddlers == 3)
        )
        if timing.cycles > 1 or is_late:
            straddlers = 0 if timing.cycles > 1 else None
        loaded = this.writes if this.kind is Kind.LOAD else None
        board.history = _History(loaded, facts.reads_flash, facts.is_taken, straddlers)
        return cycles + is_late + _REFILL * facts.is_taken


class CortexM3(CortexM4):
    name = "cortex-m3"
    _slow_multiplies: ClassVar[Mapping[str, int]] = {
        "mla": 2,
        "mls": 2,
        "smull": 4,
        "umull": 4,
        "smlal": 5,
        "umlal": 5,
    }
    minds_straddling = False  # only the Cortex-M4 has been measured for it


def _transfer_cycles(this: Instruction, facts: Facts, before: _History) -> int:
    if this.kind in (Kind.LOAD_MULTIPLE, Kind.STORE_MULTIPLE):
        return 1 + this.words
    address = this.used_as(Use.ADDRESS)
    overlaps = before.loaded is not None and not {*before.loaded} & {*address}
    if this.kind is Kind.LOAD:  # flash and RAM are on different buses
        cycles = 1 if overlaps and facts.reads_flash == before.read_flash else 2
    else:
        cycles = 1 if overlaps or len(address) == 1 else 2
    return cycles + split_accesses(this, facts)
