"""An evaluation, as text and as JSON."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tensorkiln.evaluation.scores import Classification, Regression, Score
from tensorkiln.evaluation.targets import NO_ANSWER
from tensorkiln.support.text import table

_LISTED = 10  # samples or confusions, in the text; JSON has them all
_WIDEST_MATRIX = 24


@dataclass(frozen=True)
class Disagreement:
    sample: int
    name: str
    answer: str
    other_answer: str
    truth: str | None

    def __str__(self) -> str:
        truth = f"; it is {self.truth}" if self.truth else ""
        return f"{self.name}: {self.answer}, but the other says {self.other_answer}{truth}"


@dataclass(frozen=True)
class Against:
    """A second model on the same samples."""

    model: str
    score: Score | None
    difference: Regression  # of the two models' outputs
    disagreements: list[Disagreement] | None  # None for regression


@dataclass(frozen=True)
class Evaluation:
    model: str
    board: str
    sample_names: list[str]
    score: Score | None  # None without labels
    against: Against | None = None

    @property
    def samples(self) -> int:
        return len(self.sample_names)

    @property
    def accuracy(self) -> float | None:
        return self.score.accuracy if isinstance(self.score, Classification) else None

    @property
    def agreement(self) -> float | None:
        """The share of the samples for which both models choose the same class."""
        if not self.against or self.against.disagreements is None:
            return None
        return 1 - len(self.against.disagreements) / self.samples

    @property
    def doubt(self) -> str | None:
        """What is likely wrong, if the accuracy is no better than chance."""
        return self.score.doubt if isinstance(self.score, Classification) else None

    def reaches(self, share: float) -> bool:
        return self.accuracy is not None and self.accuracy >= share - 1e-12

    def mistakes(self) -> str:
        score = self.score
        assert isinstance(score, Classification)
        cases = ", ".join(
            f"{self.sample_names[i]} is {score.truth[i]}, {_answer(score, i)}"
            for i in score.wrong[:5]
        )
        return f"{len(score.wrong)} of {self.samples} are wrong: {cases}" + (
            f"\n{self.doubt}" if self.doubt else ""
        )

    def to_json(self) -> dict[str, Any]:
        fields = {
            "model": self.model,
            "board": self.board,
            "samples": self.samples,
            "accuracy": None,
        }
        fields |= self.score.to_json() if self.score else {}
        if against := self.against:
            fields["against"] = {
                "model": against.model,
                "accuracy": None,
                **(against.score.to_json() if against.score else {}),
                "agreement": self.agreement,
                "difference": against.difference.to_json(),
                "disagreements": against.disagreements and list(map(asdict, against.disagreements)),
            }
        return fields

    def summary(self) -> list[str]:
        lines = [f"{self.model} on {self.board}: {self.score or f'{self.samples:,} samples'}"]
        if against := self.against:
            if against.score:
                lines.append(f"{against.model} on this machine: {against.score}")
            if against.disagreements is None:
                lines.append(f"Between the two: {against.difference}")
            else:
                count = f"{len(against.disagreements):,} of {self.samples:,} samples"
                lines.append(f"They disagree on {count}, and agree on {self.agreement:.2%}.")
        return [*lines, self.doubt] if self.doubt else lines

    def __str__(self) -> str:
        lines = self.summary()
        if self.against and (differing := self.against.disagreements):
            lines += [f"  {each}" for each in differing[:_LISTED]]
            if len(differing) > _LISTED:
                lines.append(f"  and {len(differing) - _LISTED:,} more")
        if isinstance(self.score, Classification):
            lines += ["", *table(self.class_rows()), "", *_confusions(self.score)]
        return "\n".join(lines)

    def class_rows(self) -> list[list[str]]:
        """With a head. Classes that are neither in the data nor among the answers are left out."""
        assert isinstance(self.score, Classification)
        other = self.against and self.against.score
        sides = [
            self.score.classes,
            *([other.classes] if isinstance(other, Classification) else []),
        ]
        head = ["class", "samples", "precision", "recall", "other's precision", "other's recall"]
        return [head[: 2 + 2 * len(sides)]] + [
            [
                each[0].name,
                f"{each[0].samples:,}",
                *(
                    "-" if x is None else f"{x:.1%}"
                    for one in each
                    for x in (one.precision, one.recall)
                ),
            ]
            for each in zip(*sides, strict=True)
            if each[0].samples or each[0].precision is not None
        ]


def _answer(score: Classification, sample: int) -> str:
    answer = score.answers[sample]
    return "and got no class" if answer == NO_ANSWER else f"not {answer}"


def _confusions(score: Classification) -> list[str]:
    matrix, names = score.confusion, score.names
    if len(names) <= _WIDEST_MATRIX:
        sides = [name if name == str(i) else f"{i} {name}" for i, name in enumerate(names)]
        rows = [
            [side, *(str(n or ".") for n in row)] for side, row in zip(sides, matrix, strict=True)
        ]
        head = ["", *map(str, range(len(names)))]
        return ["A row for each true class, and a column for each answer:", *table([head, *rows])]
    np.fill_diagonal(matrix, 0)
    worst = sorted(np.argwhere(matrix).tolist(), key=lambda at: -matrix[tuple(at)])[:_LISTED]
    return [
        "The matrix is too wide to print; --html and --json have it. The commonest confusions:",
        *(f"  {names[i]} taken for {names[j]}: {matrix[i, j]:,}" for i, j in worst),
    ]
