"""What a user can ask of quantizing."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tensorkiln.errors import InputError
from tensorkiln.support.arguments import positive
from tensorkiln.support.keywords import counted, option


def _points(points: Any) -> float:
    if not (isinstance(points, Real) and math.isfinite(points)):
        raise InputError(
            f"the greatest loss must be a number of points, such as 1.5, not {points!r}"
        )
    return float(points)


@dataclass(frozen=True)
class Quantizing:
    activations: str = option(
        "With int16, keeps more signal, in twice the RAM and more time. The default is int8.",
        default="int8",
        choices=("int8", "int16"),
    )
    weight_bits: int = option(
        "With 4, halves the flash of dense layers and ordinary convolutions. The default is 8.",
        default=8,
        type=int,
        choices=(8, 4),
    )
    max_loss: float | None = option(
        "Raises the most sensitive layers to int16 or float until accuracy falls by no more than "
        "so many percentage points. It needs labels.",
        check=_points,
        type=float,
        metavar="POINTS",
    )
    calibration_samples: int = option(
        "Calibrates on at most so many samples, spread evenly over the data. The default is 500.",
        default=500,
        check=counted("the calibration set", "samples"),
        type=positive(int),
        metavar="N",
    )
