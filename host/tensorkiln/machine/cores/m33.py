"""Cortex-M33: every instruction issues in a cycle, but many results come a cycle late."""

from typing import NamedTuple

from tensorkiln.machine.instructions import FLAGS, Instruction, Kind, Use
from tensorkiln.machine.pipeline import (
    Facts,
    InstructionTiming,
    Pipeline,
    Scoreboard,
    split_accesses,
)

_QUEUE_BYTES, _BUS_BYTES = 12, 4
LATE = InstructionTiming(latency=2, latencies={Use.ACCUMULATOR: 1, Use.STORED: 1})
_FPU = ("fpu",)
_TIMINGS = {
    Kind.MULTIPLY: LATE,
    Kind.SIMD: LATE,
    Kind.DIVIDE: InstructionTiming(7),
    Kind.FLOAT: InstructionTiming(latency=2, latencies={Use.STORED: 1}, needs=_FPU),
    Kind.FLOAT_MOVE: InstructionTiming(needs=_FPU),
    Kind.FLOAT_MULTIPLY_ADD: InstructionTiming(
        latency=4, latencies={Use.ACCUMULATOR: 3, Use.STORED: 3}, holds={"fpu": 3}
    ),
    Kind.FLOAT_DIVIDE: InstructionTiming(14, needs=_FPU),
}
_FOLLOWERS = Kind.IT, Kind.NOP, Kind.BRANCH  # which can share the cycle before


class _History(NamedTuple):
    may_share: bool = False  # its cycle with the next instruction
    set_flags: bool = False
    queued: int = _QUEUE_BYTES  # of code


class CortexM33(Pipeline):
    name = "cortex-m33"
    minds_alignment = gains_from_order = True

    def issue(self, board: Scoreboard, this: Instruction, facts: Facts) -> int:
        before = board.history or _History()
        assert isinstance(before, _History)
        timing, is_follower = self.timing(this, facts), this.kind in _FOLLOWERS
        is_paired = before.may_share and is_follower and this.size == 2
        start = -1 if is_paired else board.earliest(this, timing)

        # Code and constants come from flash on one bus, and a load goes first.
        queued = min(before.queued + _BUS_BYTES * max(start, 0), _QUEUE_BYTES)
        if queued < this.size:
            start, queued, is_paired = start + 1, queued + _BUS_BYTES, False
        cycles = board.issue(this, timing, start)
        is_bus_taken = facts.runs_from_flash and facts.reads_flash
        fetches = 0 if is_paired or is_bus_taken else timing.cycles
        queued = min(queued - this.size + _BUS_BYTES * fetches, _QUEUE_BYTES)

        if facts.is_taken:
            cycles += 1 + (is_paired and before.set_flags and (FLAGS, Use.OPERAND) in this.reads)
            queued = _BUS_BYTES
        may_share = this.size == 2 and not (is_paired or facts.is_taken or is_follower)
        board.history = _History(may_share, FLAGS in this.writes, queued)
        return cycles

    def timing(self, this: Instruction, facts: Facts) -> InstructionTiming:
        if this.words or this.kind is Kind.LOAD:
            cycles = max(this.words, 1) + split_accesses(this, facts)
            return (
                InstructionTiming(cycles, needs=_FPU)
                if this.uses_fpu
                else LATE._replace(cycles=cycles)
            )
        if this.name == "mul" and FLAGS in this.writes:
            return InstructionTiming(2)
        if this.name.startswith("vcmp"):
            return InstructionTiming(needs=_FPU)
        is_shifted = this.uses_shifter and this.kind is Kind.ARITHMETIC
        return _TIMINGS.get(this.kind, LATE if is_shifted else InstructionTiming())
