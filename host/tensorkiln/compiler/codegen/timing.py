"""What the steps of a sliced model cost, from a run in which every pause ended a step.

A *stretch* runs from one pause to the next. The model carries the most that each was seen to take,
with a margin, and ends a step before a stretch that might not fit into what is left of the limit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tensorkiln.compiler.kernels.effort import Effort

# For other inputs than those that were measured.
_MARGIN, _FLOAT_MARGIN, _SEARCH_MARGIN = 1.08, 1.25, 2.5
MOST_CYCLES = 2**30  # in a step, so that the device can count them in 32 bits

Run = Sequence[tuple[int, int]]  # its stretches: the pause at which each starts, and its cycles


@dataclass(frozen=True)
class Timing:
    limit: int
    costs: dict[int, int]  # by pause. A stretch that has none gets a step to itself.
    steps: int = 0
    worst_step: int = 0

    @classmethod
    def measured(
        cls, runs: Sequence[Run], limit: int, uses_float: bool, efforts: Sequence[Effort]
    ) -> Self:
        margin = _FLOAT_MARGIN if uses_float else _MARGIN
        margin = _SEARCH_MARGIN if any(each.has_searches for each in efforts) else margin
        runs = [[(pause, math.ceil(cycles * margin)) for pause, cycles in run] for run in runs]
        costs: dict[int, int] = {}
        for pause, cycles in (stretch for run in runs for stretch in run):
            costs[pause] = max(costs.get(pause, 0), cycles)
        steps = [_steps(run, costs, limit) for run in runs]
        is_steady = not any(each.varies for each in efforts)
        worst = max(map(max, steps))
        return cls(limit, costs, max(map(len, steps)), worst if is_steady else max(worst, limit))

    def table(self, pauses: int) -> list[int]:
        """No pause has the number 0, so it starts with the limit, which the code is free of."""
        return [self.costs.get(pause, self.limit) for pause in range(pauses)]


def _steps(run: Run, costs: dict[int, int], limit: int) -> list[int]:
    """The cycles of each, when they are cut as the device cuts them."""
    steps, left = list[int](), 0
    for pause, cycles in run:
        if costs[pause] > left:
            steps.append(0)
            left = limit
        steps[-1] += cycles
        left -= costs[pause]
    return steps
