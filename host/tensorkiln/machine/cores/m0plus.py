"""Cortex-M0+: two stages, in which nothing overlaps."""

from tensorkiln.machine.instructions import Instruction
from tensorkiln.machine.pipeline import Facts, Pipeline, Scoreboard


class CortexM0Plus(Pipeline):
    name = "cortex-m0plus"

    def issue(self, board: Scoreboard, this: Instruction, facts: Facts) -> int:
        return 1 + this.words + facts.is_taken + (this.name == "bl")
