"""What quantizing did to a model, as text and as JSON."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tensorkiln.evaluation.scores import Classification, Regression, Score
from tensorkiln.quantization.costs import Cost
from tensorkiln.support.text import table

_LISTED = 5


@dataclass(frozen=True)
class Side:
    """The model before, or after."""

    cost: Cost
    score: Score | None  # None without labels

    @property
    def accuracy(self) -> float | None:
        return self.score.accuracy if isinstance(self.score, Classification) else None

    def to_json(self) -> dict[str, Any]:
        errors = self.score.to_json() if isinstance(self.score, Regression) else {}
        return {**asdict(self.cost), "accuracy": self.accuracy, **errors}

    def cells(self) -> dict[str, str]:
        cost, score = self.cost, self.score
        cells = {"flash, bytes": f"{cost.flash:,}", "RAM, bytes": f"{cost.ram:,}"}
        if cost.unit:
            cells[cost.unit] = f"{cost.cycles:,}"
        if cost.seconds:
            cells["modelled time"] = f"{cost.seconds * 1000:,.2f} ms"
        if isinstance(score, Classification):
            cells["accuracy"] = f"{score.accuracy:.2%}"
        elif score:
            cells["root mean square error"] = f"{score.root_mean_square_error:.4g}"
        return cells


@dataclass(frozen=True)
class Sensitivity:
    layer: str
    signal_to_noise: float  # in dB, of the model's output when this layer alone is quantized


@dataclass(frozen=True)
class Quantization:
    path: Path
    target: str  # the core or the board
    precision: str
    samples: int
    calibration_samples: int
    before: Side
    after: Side
    agreement: float | None  # the share of samples that get the same class; None for regression
    difference: Regression  # of the two models' outputs
    layers: list[Sensitivity]  # from the worst
    raised: dict[str, str]  # the precision of each layer that `max_loss` has raised
    left_in_float: list[str]
    max_loss: float | None

    @property
    def loss(self) -> float | None:
        """In points of accuracy."""
        if self.before.accuracy is None or self.after.accuracy is None:
            return None
        return points_lost(self.before.accuracy, self.after.accuracy)

    @property
    def is_within_loss(self) -> bool:
        return self.max_loss is None or (self.loss is not None and self.loss <= self.max_loss)

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "before": self.before.to_json(),
            "after": self.after.to_json(),
            "difference": self.difference.to_json(),
            "layers": list(map(asdict, self.layers)),
            "loss": self.loss,
            "is_within_loss": self.is_within_loss,
        }

    def __str__(self) -> str:
        before, after = self.before.cells(), self.after.cells()
        rows = [[title, before.get(title, "-"), after.get(title, "-")] for title in after | before]
        lines = [
            f"Wrote {self.path}, calibrated on {self.calibration_samples:,} sample(s).",
            "",
            *table([[f"for {self.target}", "float", self.precision], *rows]),
            "",
        ]
        if self.agreement is None:
            lines.append(f"Between the two, on {self.samples:,} sample(s): {self.difference}.")
        else:
            lines.append(f"The two agree on {self.agreement:.2%} of {self.samples:,} sample(s).")
        if self.loss is not None:
            lines[-1] += f" The loss is {self.loss:.2f} points."
        if self.raised:
            lines += ["", "Raised to keep the accuracy:"]
            lines += [f"  {precision:<5}  {layer}" for layer, precision in self.raised.items()]
        if self.layers:
            lines += [
                "",
                "These lose the most (the output's signal to noise, with each alone quantized):",
            ]
            lines += [
                f"  {each.signal_to_noise:5.1f} dB  {each.layer}" for each in self.layers[:_LISTED]
            ]
        return "\n".join(lines)


def points_lost(before: float, after: float) -> float:
    return round(100 * (before - after), 9)
