"""The operators that have kernels of their own, in terms that belong to no file format.

All quantization is resolved here into integers, so a layer says exactly which bits come out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

import numpy as np

from tensorkiln.compiler.importers.fixed_point import INT32_MAX, INT32_MIN, Factor
from tensorkiln.tensors import Array, Shape, round_half_away

Limits = tuple[float, float]


class Layer:
    kind: ClassVar[str]


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis of an image."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first element; what follows the last is implied

    @classmethod
    def fitting(cls, size: int, taps: int, stride: int, dilation: int, same: bool) -> "Axis":
        """With no padding, or with as much as keeps the size: TensorFlow's VALID and SAME."""
        span = (taps - 1) * dilation + 1
        outputs = -(-(size if same else size - span + 1) // stride)
        padding = max((outputs - 1) * stride + span - size, 0) // 2
        return cls(size, outputs, taps, stride, dilation, padding)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def interior(self) -> range:
        """The outputs whose window touches no padding."""
        first = -(-self.padding // self.stride)
        last = (self.size + self.padding - self.span) // self.stride
        return range(first, min(last + 1, self.outputs))

    @property
    def is_padded(self) -> bool:
        return len(self.interior) < self.outputs


@dataclass(frozen=True)
class Window:
    """A window sliding over a batch of images, with channels innermost."""

    batch: int
    rows: Axis
    columns: Axis
    channels: int

    @classmethod
    def dense(cls, rows: int, depth: int) -> "Window":
        return cls(rows, Axis(1, 1), Axis(1, 1), depth)

    def upright(self) -> "Window":
        """An image of one row is the same bytes as one of one column, whose rows are short."""
        rows = self.rows
        is_flat = rows.size == rows.outputs == rows.taps == 1 and not rows.padding
        return Window(self.batch, self.columns, Axis(1, 1), self.channels) if is_flat else self

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def positions(self) -> int:
        return self.batch * self.rows.outputs * self.columns.outputs

    @property
    def is_padded(self) -> bool:
        return self.rows.is_padded or self.columns.is_padded


@dataclass(frozen=True)
class Codes:
    """The codes that a layer puts out: the one for 0.0, and the activation's limits."""

    zero_point: int
    low: int
    high: int
    dtype: str

    @classmethod
    def spanning(
        cls, dtype: str, scale: float, zero_point: int, limits: Limits = (-math.inf, math.inf)
    ) -> "Codes":
        """The codes for the real values within `limits`."""
        steps = (np.array(limits, np.float32) / np.float32(scale)).astype(np.float64)
        codes = round_half_away(steps.clip(-(2.0**40), 2.0**40)) + zero_point
        low, high = codes.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return cls(zero_point, int(low), int(high), dtype)


@dataclass(frozen=True, eq=False)
class Windowed(Layer):
    """A layer whose every output pixel comes from one window of the input."""

    window: Window
    # Elements from one output pixel to the next, where other layers write between them.
    pitch: int | None = field(default=None, kw_only=True)

    @property
    def filters(self) -> int:
        return self.window.channels

    @property
    def output_step(self) -> int:
        return self.pitch or self.filters

    @property
    def dtypes(self) -> tuple[str, str]:
        """Of the input and of the output."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Weighted(Windowed):
    """Convolution of any grouping. Depthwise and fully connected layers are cases of it."""

    kind = "conv"
    weights: Array  # [filter, row, column, channel of the filter's group]
    bias: Array
    # How often a kernel goes over the image, each time with its share of the filters.
    passes: int = field(default=1, kw_only=True)

    @property
    def filters(self) -> int:
        return len(self.weights)

    @property
    def multiply_adds(self) -> int:
        return self.window.positions * int(self.weights.size)

    @property
    def groups(self) -> int:
        return self.window.channels // int(self.weights.shape[-1])

    @property
    def parts(self) -> int:
        """The sets of filters that are applied apart."""
        return self.groups * self.passes

    @property
    def group_filters(self) -> int:
        return self.filters // self.parts

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.window.channels > 1

    @property
    def padding(self) -> int:
        """What the input holds outside the image."""
        return 0

    @property
    def is_planar(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class FloatConv(Weighted):
    """Its weights may be 16-bit floats, or int8 with `scales`, and are widened as they are read."""

    limits: Limits = (-math.inf, math.inf)
    planar: bool = False  # one image, with channels outermost in the input and the output
    scales: Array | None = None  # [filter]

    @property
    def dtypes(self) -> tuple[str, str]:
        return "float32", "float32"

    @property
    def is_planar(self) -> bool:
        return self.planar


@dataclass(frozen=True, eq=False)
class Conv(Weighted):
    """With int8 weights. The bias, the multipliers and the shifts are int64 [filter]."""

    multipliers: Array
    shifts: Array
    input_zero_point: int
    output: Codes
    input_dtype: str = "int8"
    sum_dtype: str = "int32"  # int64 sums round once, with a multiplier of 16 bits

    @property
    def dtypes(self) -> tuple[str, str]:
        return self.input_dtype, self.output.dtype

    @property
    def is_int8(self) -> bool:
        return self.dtypes == ("int8", "int8")

    @property
    def padding(self) -> int:
        return self.input_zero_point

    @property
    def matrix(self) -> Array:
        """One row of weights for each filter."""
        return self.weights.reshape(self.filters, -1).astype(np.int64)

    @property
    def folded_bias(self) -> Array:
        """The bias for sums over raw codes, with padding that holds the zero point."""
        bias: Array = self.bias - self.input_zero_point * self.matrix.sum(axis=1)
        return bias.astype(self.sum_dtype)

    def accumulator_range(self) -> tuple[Array, Array]:
        """Each filter's least and greatest sum, bias included and overflow disregarded."""
        at_ends = [self.matrix * (code - self.input_zero_point) for code in (-128, 127)]
        return (
            self.bias + np.minimum(*at_ends).sum(axis=1),
            self.bias + np.maximum(*at_ends).sum(axis=1),
        )

    def may_overflow(self) -> Array:
        """For each filter, whether its sum can wrap around before the multiplier applies."""
        least, greatest = self.accumulator_range()
        left = np.maximum(self.shifts, 0)
        return np.asarray((least < INT32_MIN >> left) | (greatest > INT32_MAX >> left))


@dataclass(frozen=True, eq=False)
class Pool(Windowed):
    """The maximum or the mean of a window. Padding takes no part in either."""

    kind = "pool"
    reduction: Literal["average", "max"]
    output: Codes

    @property
    def dtypes(self) -> tuple[str, str]:
        return self.output.dtype, self.output.dtype


class Arithmetic(Protocol):
    """What a formula has besides TIR's own operators."""

    def let(self, name: str, value: Any) -> Any: ...

    def rescale(self, value: Any, factor: Factor) -> Any: ...

    def lookup(self, table: Array, index: Any) -> Any: ...

    def headroom(self, positive: Any) -> Any:
        """How often it can be doubled."""

    def reciprocal(self, half: Any) -> Any:
        """1 / (2 * half) in Q0.31, for a half in [1/2, 1)."""


# Takes an Arithmetic and one TIR value for each operand, with narrow integers as int32.
Formula = Callable[..., Any]


@dataclass(frozen=True)
class Elementwise(Layer):
    """One formula over operands that broadcast."""

    kind = "elementwise"
    name: str
    formula: Formula
    operands: tuple[tuple[str, Shape], ...]
    dtype: str


@dataclass(frozen=True, eq=False)
class TabledAdd(Layer):
    """(a * slope + table[b as a byte]) >> shift, clamped, for two int8 tensors of one shape."""

    kind = "add"
    count: int
    slope: int
    table: Array
    shift: int
    output: Codes


@dataclass(frozen=True)
class Softmax(Layer):
    """Softmax along rows, of int8 codes, giving codes that span [0, 1)."""

    kind = "softmax"
    rows: int
    depth: int
    factor: Factor  # takes a difference of two codes to an exponent in Q5.26
    output_dtype: str


@dataclass(frozen=True)
class Softmax16(Layer):
    """Softmax along rows of int16 codes, giving Q0.15."""

    kind = "softmax"
    rows: int
    depth: int
    factor: Factor  # takes a difference of 10.0 to 65535


@dataclass(frozen=True)
class PixelSum(Layer):
    """Each channel's sum over all pixels, as int32."""

    kind = "sum"
    pixels: int
    channels: int
    dtype: str
    accumulates: bool = False  # adds to what the output holds


@dataclass(frozen=True)
class Pad(Layer):
    """Puts an integer or a zero around a tensor."""

    kind = "pad"
    dtype: str
    shape: Shape
    widths: tuple[tuple[int, int], ...]
    fill: int


@dataclass(frozen=True)
class Concat(Layer):
    """Each of `runs` runs of the output is one run of each input after another."""

    kind = "concat"
    dtype: str
    runs: int
    lengths: tuple[int, ...]


@dataclass(frozen=True)
class View(Layer):
    """The same bytes under another shape. It needs no kernel."""

    kind = "view"
