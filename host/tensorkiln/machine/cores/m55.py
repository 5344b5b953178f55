"""Cortex-M55: a vector takes its unit for two cycles, and the next may start in another after one.

No published measurement checks these rules. They follow Arm's description of overlapping beats.
"""

from typing import NamedTuple

from tensorkiln.machine.instructions import Instruction, Kind, Use
from tensorkiln.machine.pipeline import Facts, Pipeline, Scoreboard, Timing

_REFILL = 2  # after a jump
_CHAINED = {Use.ACCUMULATOR: 1, Use.STORED: 1}
_LATE = Timing(latency=2, latencies=_CHAINED)
_TIMINGS = {
    Kind.MULTIPLY: _LATE,
    Kind.SIMD: _LATE,
    Kind.DIVIDE: Timing(7),
    Kind.FLOAT: _LATE,
    Kind.FLOAT_MULTIPLY_ADD: _LATE,
    Kind.FLOAT_DIVIDE: Timing(14),
    Kind.VECTOR: Timing(holds={"integer": 2}),
    Kind.VECTOR_MULTIPLY: _LATE._replace(holds={"multiply": 2}),
    Kind.VECTOR_SUM: Timing(latency=3, latencies={Use.ACCUMULATOR: 1}, holds={"multiply": 2}),
}
_FOLLOWERS = Kind.IT, Kind.NOP, Kind.BRANCH  # which can share the cycle before


class CortexM55(Pipeline):
    name = "cortex-m55"

    def issue(self, board: Scoreboard, this: Instruction, facts: Facts) -> int:
        if this.kind is Kind.LOOP_END:  # the core jumps by itself, once it knows the loop
            return 0 if facts.is_taken else 1
        timing, is_follower = _timing(this), this.kind in _FOLLOWERS
        is_paired = bool(board.history) and is_follower and this.size == 2
        cycles = board.issue(this, timing, -1 if is_paired else board.earliest(this, timing))
        board.history = this.size == 2 and not (is_paired or facts.is_taken or is_follower)
        return cycles + _REFILL * facts.is_taken


def _timing(this: Instruction) -> Timing:
    if this.kind in (Kind.VECTOR_LOAD, Kind.VECTOR_STORE):
        return Timing(holds={"memory": max(this.lanes // 2, 2)})
    if this.words or this.kind is Kind.LOAD:
        cycles = max(-(-this.words // 2), 1)
        return _LATE._replace(cycles=cycles, needs=("memory",))
    return _TIMINGS.get(this.kind, _LATE if this.uses_shifter else Timing())
