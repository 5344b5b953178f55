"""The options of `kiln quantize`."""

import math
from collections.abc import Sequence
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


def _names(names: Any) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, list | tuple | set) else (names,)
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"keep_float takes names of layers or outputs, not {names!r}")
    return listed


@dataclass(frozen=True)
class Quantizing:
    activations: str | None = option(
        "Holds the layers to this type, and fails if that ruins an output. int16 keeps more "
        "signal, in twice the RAM and more time. The default is int8, raised where it must be.",
        choices=("int8", "int16"),
    )
    weight_bits: int | None = option(
        "With 4, halves the flash of dense layers and ordinary convolutions. If it is given, no "
        "layer is raised, as with `--activations`. The default is 8.",
        type=int,
        choices=(8, 4),
    )
    keep_float: Sequence[str] = option(
        "Leaves in float the layer, output or input of this name, or all operators of this type. "
        "It can be repeated, and `*` stands for any text.",
        default=(),
        check=_names,
        action="append",
        metavar="NAME",
    )
    max_loss: float | None = option(
        "Raises the most sensitive layers to int16 or float until no more than so many percentage "
        "points are lost: of accuracy or R² with labels, and else of the float model's answers.",
        check=_points,
        type=float,
        metavar="POINTS",
        page="quantizing.md#a-limit-on-the-loss",
    )
    calibration_samples: int = option(
        "Calibrates on at most so many samples, drawn from all classes alike. The default is 500.",
        default=500,
        check=counted("the calibration set", "samples"),
        type=positive(int),
        metavar="N",
    )

    @property
    def is_explicit(self) -> bool:
        return self.activations is not None or self.weight_bits is not None
