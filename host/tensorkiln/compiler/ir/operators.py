"""What a model means, in terms that belong to no file format.

An operator computes on the real values that its inputs stand for, and its result is quantized as
its output tensor says. Those that no pass lowers to a layer are computed as `in_relax` defines.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import tvm
from tvm import relax, te, tirx, topi

from tensorkiln.compiler.ir.graph import UNLIMITED, Expr, Graph, Limits, Operation
from tensorkiln.compiler.ir.windows import Window
from tensorkiln.errors import UnsupportedError
from tensorkiln.tensors import Array, Shape

Order = Sequence[int]  # for each axis of a transposed tensor, the axis that it was


@dataclass(frozen=True, eq=False)
class Operator(Operation):
    limits: Limits = field(default=UNLIMITED, kw_only=True)  # of a fused activation
    # On quantized tensors: TensorFlow Lite Micro's bits, or any code within a step of the truth.
    arithmetic: Literal["tflite", "real"] = field(default="real", kw_only=True)

    def in_relax(self, *inputs: Expr) -> Expr:
        """Its result for unquantized inputs, before the limits."""
        raise UnsupportedError("it is not supported on tensors of this type")

    def selected(self, count: int) -> range:
        """Which of so many inputs it only picks elements from, as it can without their scale."""
        return range(0)

    def transposed(self, order: Order) -> Self | None:
        """The operator that does the same to inputs and a result that are all so transposed."""
        return None

    def in_numpy(self, *inputs: Array) -> Array:
        """For an operator that only rearranges its inputs, so that constants fold at once."""
        raise NotImplementedError

    @property
    def has_numpy(self) -> bool:
        return type(self).in_numpy is not Operator.in_numpy


@dataclass(frozen=True, eq=False)
class Unsupported(Operator):
    """Stands in for a node that is refused."""

    reason: str


@dataclass(frozen=True, eq=False)
class Primitive(Operator):
    """Any other operator of Relax: a call whose tensor arguments the node's inputs replace."""

    call: Expr
    function: Any = None  # the TIR that it calls

    def in_relax(self, *inputs: Expr) -> Expr:
        given, call = iter(inputs), self.call
        arguments = [with_tensors(argument, lambda _: next(given)) for argument in call.args]
        if self.function:
            arguments[0] = relax.BlockBuilder.current().add_func(self.function, "computed")
        return relax.Call(call.op, arguments, call.attrs, call.ty_args)

    def selected(self, count: int) -> range:
        names = ("broadcast_to", "flip", "gather_elements", "gather_nd", "repeat", "take", "tile")
        return range(self.call.op.name.removeprefix("relax.") in names)


def with_tensors(argument: Expr, change: Callable[[Expr], Any]) -> Expr:
    if isinstance(argument, relax.Tuple):
        return relax.Tuple([with_tensors(each, change) for each in argument.fields])
    return change(argument) if isinstance(argument.ty, relax.TensorType) else argument


@dataclass(frozen=True, eq=False)
class OnElements(Operator):
    """Each element of the result comes from one of each input, as they broadcast."""

    def transposed(self, order: Order) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Convert(OnElements):
    """The same real values under another quantization, or none."""


@dataclass(frozen=True, eq=False)
class Reinterpret(OnElements):
    """The same codes under another quantization, or none."""


@dataclass(frozen=True, eq=False)
class Pointwise(OnElements):
    function: str  # one of COMPOSITES, or else an operator of Relax
    parameters: tuple[Any, ...] = ()

    def in_relax(self, *inputs: Expr) -> Expr:
        if self.function in COMPOSITES:
            return COMPOSITES[self.function](*inputs, *self.parameters)
        return relax.Call(tvm.ir.Op.get(f"relax.{self.function}"), inputs)


def _number(value: float, like: Expr) -> Expr:
    return relax.const(value, str(like.ty.dtype))


def limited(x: Expr, limits: Limits) -> Expr:
    for limit, bound in zip(limits, (relax.op.maximum, relax.op.minimum), strict=True):
        if math.isfinite(limit):
            x = relax.BlockBuilder.current().normalize(x)
            x = bound(x, _number(limit, x))
    return x


def _below_zero(x: Expr, value: Expr) -> Expr:
    return relax.op.where(relax.op.less(x, _number(0, x)), value, x)


def _dynamic_quantize(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    steps = relax.op.round(x / scale) + zero_point.astype("float32")
    return relax.op.clip(steps, 0, 255).astype("uint8")


def _sum_dtype(x: Expr) -> str | None:
    """Products of plain int16 values are summed in int32."""
    return "int32" if str(x.ty.dtype) == "int16" else None


COMPOSITES: dict[str, Callable[..., Expr]] = {
    "cast": relax.op.astype,
    "centre": lambda code, zero_point: code.astype("int16") - zero_point.astype("int16"),
    "clip": lambda x: x,  # by its limits
    "dynamic_quantize": _dynamic_quantize,
    "elu": lambda x: _below_zero(x, relax.op.exp(x) - _number(1, x)),
    "hard_swish": lambda x: x * limited(x + _number(3, x), (0, 6)) * _number(1 / 6, x),
    "leaky_relu": relax.op.nn.leakyrelu,
    "prelu": lambda x, slope: _below_zero(x, x * slope),
    "softplus": relax.op.nn.softplus,
    "squared_difference": lambda a, b: relax.op.square(a - b),
}


@dataclass(frozen=True, eq=False)
class Chain(OnElements):
    """Pointwise operators that make one function of one tensor."""

    body: Graph


@dataclass(frozen=True, eq=False)
class OnImages(Operator):
    window: Window
    channels_first: bool = field(default=False, kw_only=True)  # until the layout pass


@dataclass(frozen=True, eq=False)
class Convolution(OnImages):
    """Takes an image, weights as [filter, row, column, channel of its group], and maybe a bias.

    A transposed convolution is one over its input `spread` with zeros, as the window describes it.
    """

    spread: tuple[int, int] = (1, 1)

    def in_relax(self, *inputs: Expr) -> Expr:
        (image, weights, *bias), axes = inputs, (self.window.rows, self.window.columns)
        sums = relax.op.nn.conv2d(
            image,
            relax.op.permute_dims(weights, [1, 2, 3, 0]),
            [axis.stride for axis in axes],
            [*(axis.padding for axis in axes), *(axis.padding_after for axis in axes)],
            [axis.dilation for axis in axes],
            groups=self.window.channels // int(weights.ty.shape[3]),
            data_layout="NHWC",
            kernel_layout="HWIO",
            out_dtype=_sum_dtype(image),
        )
        return sum(bias, sums)


@dataclass(frozen=True, eq=False)
class Pooling(OnImages):
    reduction: Literal["average", "max"]
    counts_padding: bool = False

    def selected(self, count: int) -> range:
        return range(self.reduction == "max")


@dataclass(frozen=True, eq=False)
class ResizeBilinear(Operator):
    """Of quantized images with their channels last."""

    aligns_corners: bool
    centres_pixels: bool


@dataclass(frozen=True, eq=False)
class Dense(Operator):
    """Takes rows along the last axis, weights as [filter, element], and maybe a bias."""

    def in_relax(self, *inputs: Expr) -> Expr:
        rows, weights, *bias = inputs
        return sum(bias, relax.op.matmul(rows, relax.op.permute_dims(weights), _sum_dtype(rows)))


@dataclass(frozen=True, eq=False)
class MatMul(Operator):
    def in_relax(self, *inputs: Expr) -> Expr:
        return relax.op.matmul(*inputs)


@dataclass(frozen=True, eq=False)
class Reduce(Operator):
    """Leaves its axes in place, with a size of 1."""

    function: str  # max, mean, min or sum
    axes: tuple[int, ...]

    def in_relax(self, *inputs: Expr) -> Expr:
        return getattr(relax.op, self.function)(*inputs, list(self.axes), keepdims=True)

    def selected(self, count: int) -> range:
        return range(self.function in ("max", "min"))

    def transposed(self, order: Order) -> Self:
        return replace(self, axes=tuple(sorted(map(order.index, self.axes))))


@dataclass(frozen=True, eq=False)
class AlongAxis(Operator):
    axis: int  # counted from the front

    def transposed(self, order: Order) -> Self:
        return replace(self, axis=order.index(self.axis))


@dataclass(frozen=True, eq=False)
class Normalize(AlongAxis):
    function: Literal["l2", "log_softmax", "softmax"]
    gain: float = 1  # on the input

    def in_relax(self, *inputs: Expr) -> Expr:
        (x,) = inputs
        if self.function == "l2":
            norm = relax.op.sqrt(relax.op.sum(x * x, self.axis, keepdims=True))
            return x / relax.op.maximum(norm, _number(1e-6, x))
        scaled = x if self.gain == 1 else x * _number(self.gain, x)
        return getattr(relax.op.nn, self.function)(scaled, self.axis)


@dataclass(frozen=True, eq=False)
class Lstm(Operator):
    """Takes a quantized sequence, the hidden and the cell state, and by gate the four weights on
    the input, the four on the state and the four biases. Gives the sequence and both states."""

    time_axis: int
    cell_limit: float  # or 0


@dataclass(frozen=True, eq=False)
class Svdf(Operator):
    """Takes an input, the memory, weights over features and over time, and maybe a bias. Gives the
    result and the memory."""

    rank: int


@dataclass(frozen=True, eq=False)
class Move(Operator):
    def selected(self, count: int) -> range:
        return range(1)


@dataclass(frozen=True, eq=False)
class Reshape(Move):
    shape: Shape

    def in_numpy(self, *inputs: Array) -> Array:
        return inputs[0].reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Transpose(Move):
    order: tuple[int, ...]

    def in_relax(self, *inputs: Expr) -> Expr:
        return relax.op.permute_dims(*inputs, self.order)

    def in_numpy(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.order)


@dataclass(frozen=True, eq=False)
class Slice(Move):
    ranges: tuple[range, ...]  # one for each axis

    def in_relax(self, *inputs: Expr) -> Expr:
        def compute(x: Any) -> Any:
            def element(*at: Any) -> Any:
                return x[tuple(r.start + i * r.step for r, i in zip(self.ranges, at, strict=True))]

            return te.compute([len(each) for each in self.ranges], element, "section")

        return relax.BlockBuilder.current().emit_te(compute, *inputs)

    def in_numpy(self, *inputs: Array) -> Array:
        return inputs[0][np.ix_(*self.ranges)]

    def transposed(self, order: Order) -> Self:
        return replace(self, ranges=tuple(self.ranges[axis] for axis in order))


@dataclass(frozen=True, eq=False)
class Take(Move, AlongAxis):
    """Picks along an axis, at places that are known."""

    places: Array

    def in_relax(self, *inputs: Expr) -> Expr:
        return relax.op.take(*inputs, relax.const(self.places, self.places.dtype.name), self.axis)

    def in_numpy(self, *inputs: Array) -> Array:
        return inputs[0].take(self.places, self.axis)


@dataclass(frozen=True, eq=False)
class Concatenate(Move, AlongAxis):
    def selected(self, count: int) -> range:
        return range(count)

    def in_numpy(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True, eq=False)
class Padding(Move):
    widths: tuple[tuple[int, int], ...]
    fill: float

    def in_relax(self, *inputs: Expr) -> Expr:
        before, after = map(list, zip(*self.widths, strict=True))
        fill = tirx.const(self.fill, str(inputs[0].ty.dtype))
        return relax.BlockBuilder.current().emit_te(topi.nn.pad, *inputs, before, after, fill)

    def transposed(self, order: Order) -> Self:
        return replace(self, widths=tuple(self.widths[axis] for axis in order))
