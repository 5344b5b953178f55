"""Cortex-M7: two instructions issue in a cycle, in order, unless they need the same unit.

It has two stages for arithmetic. Addresses and shifts need their operands in the early one, and a
simple instruction whose operands are there by then runs in it too.
"""

from tensorkiln.machine.instructions import FLAGS, Instruction, Kind, Use
from tensorkiln.machine.pipeline import Facts, InstructionTiming, Pipeline, Scoreboard

_MISPREDICTION, _UNALIGNED_LOAD = 7, 3


def _latencies(operand: int, factor: int, accumulator: int, early: int) -> dict[Use, int]:
    return {
        Use.OPERAND: operand,
        Use.FACTOR: factor,
        Use.ACCUMULATOR: accumulator,
        Use.ADDRESS: early,
        Use.SHIFTED: early,
        Use.STORED: max(operand - 1, 0),
    }


_EARLY = _latencies(operand=0, factor=1, accumulator=0, early=1)
_LATE = _latencies(operand=1, factor=1, accumulator=0, early=2)
_WORD = _latencies(operand=1, factor=2, accumulator=1, early=2)
_BYTE = _latencies(operand=2, factor=2, accumulator=1, early=3)
_PRODUCT = _latencies(operand=2, factor=2, accumulator=1, early=3)
_ALONE = Kind.LOAD_MULTIPLE, Kind.STORE_MULTIPLE, Kind.DIVIDE
_FIRST_ONLY = Kind.BIT_FIELD, Kind.SIMD
_MULTIPLIER, _FPU = {"multiplier or store": 1}, {"fpu": 1}
_ADDER = "float adder"
_TIMINGS = {
    Kind.MULTIPLY: InstructionTiming(latencies=_PRODUCT, holds=_MULTIPLIER),
    Kind.DIVIDE: InstructionTiming(7, latencies=_LATE),
    Kind.STORE: InstructionTiming(holds=_MULTIPLIER),
    Kind.FLOAT: InstructionTiming(
        latency=3, latencies={Use.STORED: 2}, holds=_FPU, needs=(_ADDER,)
    ),
    Kind.FLOAT_MULTIPLY_ADD: InstructionTiming(
        latency=5, latencies={Use.ACCUMULATOR: 3, Use.STORED: 4}, holds=_FPU, blocks={_ADDER: 4}
    ),
    Kind.FLOAT_DIVIDE: InstructionTiming(15, holds=_FPU),
}


class CortexM7(Pipeline):
    name = "cortex-m7"
    width = 2
    predicts_branches = has_banks = minds_alignment = gains_from_order = True

    def can_be_second(self, this: Instruction) -> bool:
        return this.kind not in _ALONE + _FIRST_ONLY

    def issue(self, board: Scoreboard, this: Instruction, facts: Facts) -> int:
        timing = _timing(this, facts)
        may_pair = bool(board.history) and self.can_be_second(this)
        # A multiply-add keeps the FPU's second slot from all else for a while.
        if this.uses_fpu and board.busy.get(_ADDER, -1) >= 0:
            may_pair = False
        if this.kind in (Kind.BRANCH, Kind.IT):  # they read their flags late
            board.busy.pop((FLAGS, Use.OPERAND), None)
        start = board.earliest(this, timing, may_pair)
        if _runs_early(board, this, start):
            timing = timing._replace(latencies=_EARLY)
        cycles = board.issue(this, timing, start)
        # Whether the second slot of its cycle is free.
        board.history = start >= 0 and this.kind not in _ALONE and not facts.is_mispredicted
        return cycles + _MISPREDICTION * facts.is_mispredicted


def _timing(this: Instruction, facts: Facts) -> InstructionTiming:
    if this.kind in (Kind.LOAD_MULTIPLE, Kind.STORE_MULTIPLE):
        return InstructionTiming(
            -(-this.words // 2),
            latencies=_WORD if not this.uses_fpu else {},
            needs=(_ADDER,) * this.uses_fpu,
        )
    if this.kind is Kind.LOAD:
        latencies = {"ldr": _WORD, "vldr": {}}.get(this.name, _BYTE)
        cycles = 1 + _UNALIGNED_LOAD * bool(facts.misalignment)
        return InstructionTiming(cycles, latencies=latencies, holds={f"bank {facts.bank}": 1})
    if this.name.startswith("vcmp"):
        return InstructionTiming(holds=_FPU)
    if this.kind is Kind.FLOAT_MOVE and any(each[0] == "s" for each in this.writes):
        return _TIMINGS[Kind.FLOAT]._replace(holds={})
    shifter = {"shifter": 1} if this.uses_shifter else {}
    return _TIMINGS.get(this.kind, InstructionTiming(latencies=_LATE, holds=shifter))


def _runs_early(board: Scoreboard, this: Instruction, start: int) -> bool:
    is_simple = this.name in ("add", "addw", "sub", "subw", "mov", "movw") and not this.uses_shifter
    is_able = this.kind is Kind.SHIFT or (is_simple and start >= 0)
    return is_able and all(board.busy.get((r, Use.SHIFTED), -1) <= start for r, _ in this.reads)
