"""Cortex-M55: a vector takes its unit for two cycles, and the next may start in another after one.

No published measurement checks these rules. They follow Arm's description of overlapping beats.
"""

from tensorkiln.machine.cores.m33 import LATE, CortexM33
from tensorkiln.machine.instructions import Instruction, Kind, Use
from tensorkiln.machine.pipeline import Facts, InstructionTiming, Scoreboard

_BEATS = 2  # cycles for a whole vector
_SUM = InstructionTiming(latency=3, latencies={Use.ACCUMULATOR: 1}, holds={"multiply": _BEATS})
_TIMINGS = {
    Kind.FLOAT: LATE._replace(needs=("multiply",)),
    Kind.FLOAT_MULTIPLY_ADD: LATE._replace(needs=("multiply",)),
    Kind.FLOAT_DIVIDE: InstructionTiming(14, latency=2, needs=("multiply",)),
    Kind.VECTOR: InstructionTiming(holds={"integer": _BEATS}),
    Kind.VECTOR_MULTIPLY: LATE._replace(holds={"multiply": _BEATS}),
    Kind.VECTOR_SUM: _SUM,
}


class CortexM55(CortexM33):
    """Its scalar side is much as a Cortex-M33's, with buses for code and data that are wider."""

    name = "cortex-m55"

    def issue(self, board: Scoreboard, this: Instruction, facts: Facts) -> int:
        if this.kind is Kind.LOOP_END:  # the core jumps by itself while the loop runs
            return 0 if facts.is_taken else 2
        return super().issue(board, this, facts._replace(runs_from_flash=False))

    def timing(self, this: Instruction, facts: Facts) -> InstructionTiming:
        if this.kind in (Kind.VECTOR_LOAD, Kind.VECTOR_STORE):
            cycles = max(this.lanes // 2, _BEATS)
            return InstructionTiming(latency=cycles - 1, holds={"memory": cycles})
        if this.words or this.kind is Kind.LOAD:
            scalar = super().timing(this, facts)
            cycles = scalar.cycles - this.words // 2
            return LATE._replace(cycles=cycles, needs=("memory",))
        if this.name.startswith("vcmp") and this.kind is Kind.FLOAT:
            return InstructionTiming(needs=("multiply",))
        if this.name == "vctp":
            return InstructionTiming(latency=3, holds={"integer": _BEATS})
        if this.kind is Kind.VECTOR_SUM and "ml" not in this.name:
            return _SUM._replace(holds={"integer": _BEATS})
        return _TIMINGS.get(this.kind) or super().timing(this, facts)
