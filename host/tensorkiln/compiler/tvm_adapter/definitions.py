"""What our operators mean in Relax, for those that TVM is left to compute."""

import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from tensorkiln.compiler.ir import operators, signals
from tensorkiln.compiler.ir.graph import Expr, Limits
from tensorkiln.errors import UnsupportedError


def definition(operator: operators.Operator, *inputs: Expr) -> Expr:
    """Its result for unquantized inputs, in the Relax function that is being built."""
    return _limited(_unlimited(operator, *inputs), operator.limits)


def _unlimited(operator: operators.Operator, *inputs: Expr) -> Expr:
    scope = relax.BlockBuilder.current()
    match operator:
        case operators.Primitive():
            return _primitive(operator, *inputs)
        case operators.Pointwise() if operator.function in COMPOSITES:
            return COMPOSITES[operator.function](*inputs, *operator.parameters)
        case operators.Pointwise():
            return relax.Call(tvm.ir.Op.get(f"relax.{operator.function}"), inputs)
        case operators.Convolution():
            return _convolution(operator, *inputs)
        case operators.Dense():
            rows, weights, *bias = inputs
            sums = relax.op.matmul(rows, relax.op.permute_dims(weights), _sum_dtype(rows))
            return sum(bias, sums)
        case operators.MatMul():
            return relax.op.matmul(*inputs)
        case operators.Reduce():
            return getattr(relax.op, operator.function)(*inputs, list(operator.axes), keepdims=True)
        case operators.Normalize():
            return _normalize(operator, *inputs)
        case operators.Transpose():
            return relax.op.permute_dims(*inputs, operator.order)
        case operators.Take(places=places):
            return relax.op.take(*inputs, relax.const(places, places.dtype.name), operator.axis)
        case operators.Padding():
            before, after = map(list, zip(*operator.widths, strict=True))
            fill = tirx.const(operator.fill, str(inputs[0].ty.dtype))
            return scope.emit_te(topi.nn.pad, *inputs, before, after, fill)
        case operators.Slice():
            return scope.emit_te(lambda x: _slice(operator, x), *inputs)
        case signals.Frames():
            return scope.emit_te(lambda x: _frames(operator, x), *inputs)
        case signals.Mirror():
            return scope.emit_te(lambda x: _mirror(operator, x), *inputs)
    raise UnsupportedError("it is not supported on tensors of this type")


def _primitive(operator: operators.Primitive, *inputs: Expr) -> Expr:
    given, call = iter(inputs), operator.call
    arguments = [with_tensors(argument, lambda _: next(given)) for argument in call.args]
    if operator.function:
        arguments[0] = relax.BlockBuilder.current().add_func(operator.function, "computed")
    return relax.Call(call.op, arguments, call.attrs, call.ty_args)


def with_tensors(argument: Expr, change: Callable[[Expr], Any]) -> Expr:
    if isinstance(argument, relax.Tuple):
        return relax.Tuple([with_tensors(each, change) for each in argument.fields])
    return change(argument) if isinstance(argument.ty, relax.TensorType) else argument


def _convolution(operator: operators.Convolution, image: Expr, weights: Expr, *bias: Expr) -> Expr:
    axes = operator.window.rows, operator.window.columns
    sums = relax.op.nn.conv2d(
        image,
        relax.op.permute_dims(weights, [1, 2, 3, 0]),
        [axis.stride for axis in axes],
        [*(axis.padding for axis in axes), *(axis.padding_after for axis in axes)],
        [axis.dilation for axis in axes],
        groups=operator.window.channels // int(weights.ty.shape[3]),
        data_layout="NHWC",
        kernel_layout="HWIO",
        out_dtype=_sum_dtype(image),
    )
    return sum(bias, sums)


def _normalize(operator: operators.Normalize, x: Expr) -> Expr:
    if operator.function == "l2":
        norm = relax.op.sqrt(relax.op.sum(x * x, operator.axis, keepdims=True))
        return x / relax.op.maximum(norm, _number(1e-6, x))
    scaled = x if operator.gain == 1 else x * _number(operator.gain, x)
    return getattr(relax.op.nn, operator.function)(scaled, operator.axis)


def _slice(operator: operators.Slice, x: Any) -> Any:
    def element(*at: Any) -> Any:
        return x[tuple(r.start + i * r.step for r, i in zip(operator.ranges, at, strict=True))]

    return te.compute([len(each) for each in operator.ranges], element, "section")


def _frames(frames: signals.Frames, x: Any) -> Any:
    def element(*at: Any) -> Any:
        frame, offset, *after = at[frames.axis :]
        return x(*at[: frames.axis], frames.start + frame * frames.step + offset, *after)

    shape = [*x.shape[: frames.axis], frames.count, frames.size, *x.shape[frames.axis + 1 :]]
    return te.compute(shape, element, "frames")


def _mirror(mirror: signals.Mirror, x: Any) -> Any:
    *rows, length = map(int, x.shape)

    def element(*at: Any) -> Any:
        return x(*at[:-1], signals.reflected(at[-1] - mirror.before, length))

    return te.compute([*rows, mirror.before + length + mirror.after], element, "mirrored")


def _number(value: float, like: Expr) -> Expr:
    return relax.const(value, str(like.ty.dtype))


def _limited(x: Expr, limits: Limits) -> Expr:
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
    "hard_swish": lambda x: x * _limited(x + _number(3, x), (0, 6)) * _number(1 / 6, x),
    "leaky_relu": relax.op.nn.leakyrelu,
    "prelu": lambda x, slope: _below_zero(x, x * slope),
    "softplus": relax.op.nn.softplus,
    "squared_difference": lambda a, b: relax.op.square(a - b),
}
