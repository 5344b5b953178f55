"""Chooses the trials that promise the most for the whole model.

The compiler estimates each candidate. A Bayesian linear model learns how far off that is, from the
candidate's task, method and settings, so a measurement of one layer informs the others.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.compiler.trials import Task
from tensorkiln.tuning_file import TaskRecord

# Prior standard deviations of the estimates' errors, in the logarithm of the cycles.
_TASK_SIGMA, _FEATURE_SIGMA, _NOISE_SIGMA = 1.0, 0.1, 0.04
_OPTIMISM = 1.5  # a candidate is ranked as if it were so many deviations faster than predicted


class TrialRanking:
    def __init__(self, tasks: Sequence[Task], records: Mapping[str, TaskRecord]) -> None:
        self._trials = [(task, schedule) for task in tasks for schedule in task.candidates]
        self._records = records
        words = [_feature_names(task.name, schedule) for task, schedule in self._trials]
        names = {word: index for index, word in enumerate(dict.fromkeys(itertools.chain(*words)))}
        self._features = np.zeros((len(words), len(names)))
        for row, own in zip(self._features, words, strict=True):
            row[[names[word] for word in own]] = [_TASK_SIGMA, *[_FEATURE_SIGMA] * (len(own) - 1)]
        self._estimates = np.log([task.candidates[s].cycles for task, s in self._trials])

    def most_promising(self) -> Iterator[tuple[Task, str]]:
        """Untried candidates, best first. Each counts as measured, so that the next differs."""
        results = [self._records[task.name].trials.get(s) for task, s in self._trials]
        is_untried = np.array([result is None for result in results])
        known = [index for index, result in enumerate(results) if isinstance(result, int)]
        errors = (
            np.log([max(int(results[index] or 0), 1) for index in known]) - self._estimates[known]
        )
        seen, noise = self._features[known], _NOISE_SIGMA**2
        covariance = np.linalg.inv(np.eye(seen.shape[1]) + seen.T @ seen / noise)
        means = self._estimates + self._features @ covariance @ seen.T @ errors / noise
        spread = self._features @ covariance
        runs = np.array([task.runs for task, _ in self._trials])
        best = np.array([best_cycles(self._records[task.name]) for task, _ in self._trials], float)
        tasks = np.array([task.name for task, _ in self._trials])
        while is_untried.any():
            deviations = np.sqrt((spread * self._features).sum(axis=1) + noise)
            gains = runs * (best - np.exp(means - _OPTIMISM * deviations))
            # Candidates with no expected gain are ranked by their relative loss.
            promise = np.where(gains > 0, gains, gains / (runs * best))
            index = int(np.argmax(np.where(is_untried, promise, -np.inf)))
            is_untried[index] = False
            yield self._trials[index]
            if self._trials[index][1] not in self._records[tasks[index]].trials:  # not skipped
                shared = spread @ self._features[index]
                spread -= np.outer(shared, spread[index]) / (shared[index] + noise)
                own = tasks == tasks[index]
                best[own] = min(best[index], np.exp(means[index]))


def best_cycles(record: TaskRecord) -> int:
    cycles = record.trials.get(record.best)
    return cycles if isinstance(cycles, int) else 0


def _feature_names(task: str, schedule: str) -> list[str]:
    method, *choices = schedule.split()
    return [task, method, f"{method} {task}", *(f"{method} {choice}" for choice in choices)]
