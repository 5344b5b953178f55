"""A layer's form that computes one output row at a time, so that a chain can stream."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorkiln.compiler.ir.windows import Axis

if TYPE_CHECKING:
    from tensorkiln.compiler.ir.layers import Layer


@dataclass(frozen=True)
class Reading:
    """How a layer reads an input that has `rows.size` rows."""

    rows: Axis
    dtype: str
    channels: int = 1
    left: int = 0  # elements of padding beside each row
    right: int = 0
    fill: float | None = None  # what padding holds, if the layer reads any


@dataclass(frozen=True, eq=False)
class RowForm:
    layer: "Layer"  # for one row
    reading: Reading
    step: int  # elements from one row of the output to the next, or 0 if all add to the same sums
    finish: "Layer | None" = None  # makes the output from those sums
    whole_inputs: tuple[int, ...] = ()  # which every row reads as they are
