"""How good a model's answers are."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from tensorkiln.evaluation.targets import Targets
from tensorkiln.tensors import Array, TensorSpec

_Z_95 = 1.959964


@dataclass(frozen=True)
class ClassScore:
    name: str
    samples: int
    precision: float | None  # None if the model never chose it
    recall: float | None  # None if no sample has it


@dataclass(frozen=True, eq=False)
class Classification:
    names: list[str]
    truth: Array
    answers: Array

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.answers == self.truth))

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%. Unlike the normal one, it holds for few samples and near 100%."""
        share, weight = self.accuracy, _Z_95**2 / len(self.truth)
        half = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
        low, high = ((share + weight / 2 + side) / (1 + weight) for side in (-half, half))
        return max(low, 0), min(high, 1)

    @property
    def chance(self) -> float:
        """The accuracy that the same answers would have if they were dealt out at random."""
        shares = np.bincount(self.truth, minlength=len(self.names)) / len(self.truth)
        if shares.max() == 1:  # any order of the answers would then score the same
            return 1 / max(len(self.names), 2)
        return float(shares[self.answers[self._is_class]].sum() / len(self.truth))

    @property
    def is_no_better_than_chance(self) -> bool:
        """Within three standard errors of it. The cap spares a good result on few samples."""
        chance = self.chance
        error = math.sqrt(chance * (1 - chance) / len(self.truth))
        return self.accuracy <= chance + min(3 * error, (1 - chance) / 4)

    @property
    def doubt(self) -> str | None:
        """What to tell a user whose result is no better than chance."""
        if not self.is_no_better_than_chance:
            return None
        return (
            f"An accuracy of {self.accuracy:.2%} is no better than chance ({self.chance:.1%}). The "
            "likely mistake is in the scaling of the data (--scale and --offset, or --mean and "
            "--std) or in the order of the classes (--labels)."
        )

    @property
    def _is_class(self) -> Array:
        return np.asarray((self.answers >= 0) & (self.answers < len(self.names)))

    @property
    def wrong(self) -> list[int]:
        return [int(index) for index in np.flatnonzero(self.answers != self.truth)]

    @property
    def confusion(self) -> Array:
        """[true class, chosen class]. An answer that is no class is in no column."""
        matrix = np.zeros((len(self.names),) * 2, np.int64)
        is_class = self._is_class
        np.add.at(matrix, (self.truth[is_class], self.answers[is_class]), 1)
        return matrix

    @property
    def classes(self) -> list[ClassScore]:
        matrix, samples = self.confusion, np.bincount(self.truth, minlength=len(self.names))
        counts = (each.tolist() for each in (matrix.diagonal(), matrix.sum(axis=0), samples))
        return [
            ClassScore(
                name, true, right / chosen if chosen else None, right / true if true else None
            )
            for name, right, chosen, true in zip(self.names, *counts, strict=True)
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "interval": self.interval,
            "chance": self.chance,
            "no_better_than_chance": self.is_no_better_than_chance,
            "classes": list(map(asdict, self.classes)),
            "confusion": self.confusion.tolist(),
            "wrong": self.wrong,
        }

    def __str__(self) -> str:
        low, high = self.interval
        right = f"{len(self.truth) - len(self.wrong):,} of {len(self.truth):,} right"
        if unanswered := np.count_nonzero(~self._is_class):
            right += f", {unanswered:,} with NaN or no class"
        return f"accuracy {self.accuracy:.2%} ({right}; 95% interval {low:.1%} to {high:.1%})"


@dataclass(frozen=True)
class Regression:
    mean_absolute_error: float
    root_mean_square_error: float
    largest_error: float
    r_squared: float | None  # None if the targets are all alike

    @classmethod
    def of(cls, actual: Array, wanted: Array) -> Self:
        errors = np.abs(actual.astype(np.float64) - wanted)
        square, variance = float(np.mean(errors**2)), float(wanted.var(axis=0).mean())
        explained = 1 - square / variance if variance else None
        return cls(float(errors.mean()), math.sqrt(square), float(errors.max()), explained)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return (
            f"mean absolute error {self.mean_absolute_error:.4g}, root mean square error "
            f"{self.root_mean_square_error:.4g}, largest error {self.largest_error:.4g}"
            + ("" if self.r_squared is None else f", R² {self.r_squared:.4f}")
        )


Score = Classification | Regression


def score(output: TensorSpec, rows: Array, targets: Targets | None) -> Score | None:
    if targets is None:
        return None
    if targets.classes is None:
        return Regression.of(rows, targets.values)
    return Classification(targets.classes, targets.values, targets.chosen(output, rows))
