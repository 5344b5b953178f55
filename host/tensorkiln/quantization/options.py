"""The options of `kiln quantize`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from tensorkiln.support.arguments import positive
from tensorkiln.support.keywords import listed, option
from tensorkiln.support.validation import Must

_Names = Annotated[tuple[str, ...], Must("be names of layers or outputs")]
_Points = Annotated[float, Must("be a number of points, such as 1.5", allow_inf_nan=False)]


@dataclass(frozen=True)
class Quantizing:
    activations: Literal["int8", "int16"] | None = option(
        "Holds the layers to this type, and fails if that ruins an output. int16 keeps more "
        "signal, in twice the RAM and more time. The default is int8, raised where it must be.",
    )
    weight_bits: Literal[8, 4] | None = option(
        "With 4, halves the flash of dense layers and ordinary convolutions. If it is given, no "
        "layer is raised, as with `--activations`. The default is 8.",
        type=int,
    )
    keep_float: _Names = option(
        "Leaves in float the layer, output or input of this name, or all operators of this type. "
        "It can be repeated, and `*` stands for any text.",
        default=(),
        convert=listed,
        action="append",
        metavar="NAME",
    )
    max_loss: _Points | None = option(
        "Raises the most sensitive layers to int16 or float until no more than so many percentage "
        "points are lost: of accuracy or R² with labels, and else of the float model's answers.",
        type=float,
        metavar="POINTS",
        page="quantizing.md#a-limit-on-the-loss",
    )
    calibration_samples: Annotated[int, Must("be a positive number of samples", gt=0)] = option(
        "Calibrates on at most so many samples, drawn from all classes alike. The default is 500.",
        default=500,
        type=positive(int),
        metavar="N",
    )

    @property
    def is_explicit(self) -> bool:
        return self.activations is not None or self.weight_bits is not None
