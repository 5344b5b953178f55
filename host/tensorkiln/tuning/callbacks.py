"""A search's progress after each round, and the default callbacks that show and log it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.errors import OutputError


@dataclass(frozen=True)
class TaskProgress:
    name: str
    runs: int  # in one inference
    trials: int
    start_cycles: int  # of one run
    best_cycles: int
    schedule: str


@dataclass(frozen=True)
class Progress:
    trials: int
    budget: int
    unit: str
    start_cycles: int  # of the whole model, as measured
    tasks: list[TaskProgress]

    @property
    def estimate(self) -> int:
        """For the whole model with the best schedules so far."""
        return self.start_cycles - sum(
            t.runs * (t.start_cycles - t.best_cycles) for t in self.tasks
        )


Callback = Callable[[Progress], None]


def show_table(progress: Progress) -> None:
    width = max((len(task.name) for task in progress.tasks), default=0)
    row = f"{{:<{width}}}  {{:>4}}  {{:>6}}  {{:>11}}  {{:>6}}  {{}}".format
    lines = [row("task", "runs", "trials", "best", "gain", "schedule")]
    for task in progress.tasks:
        gain = 1 - task.best_cycles / max(task.start_cycles, 1)
        figures = task.runs, task.trials, f"{task.best_cycles:,}", f"{gain:.1%}"
        lines.append(row(task.name, *figures, task.schedule))
    total = f"an estimated {progress.estimate:,} {progress.unit}"
    print(
        *lines,
        f"{progress.trials} of {progress.budget} trials: {total}\n",
        sep="\n",
        file=sys.stderr,
    )


def log_latency(path: Path) -> Callback:
    """Appends a line with the trials so far and the estimated total."""

    def log(progress: Progress) -> None:
        try:
            with path.open("a") as file:
                print(progress.trials, progress.estimate, progress.unit, sep="\t", file=file)
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}") from None

    return log
