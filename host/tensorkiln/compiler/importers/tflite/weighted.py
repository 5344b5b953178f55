"""Integer operators that sum: convolutions, products, pools and reductions."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import tflite
from tvm import relax

from tensorkiln.compiler.importers import formulas
from tensorkiln.compiler.importers.emitter import require
from tensorkiln.compiler.importers.fixed_point import Factor, factors
from tensorkiln.compiler.importers.graph import Expr, constant
from tensorkiln.compiler.importers.layers import Axis, Conv, Pool, Softmax, Softmax16, Window
from tensorkiln.compiler.importers.tflite.reader import Operator, Tensor
from tensorkiln.compiler.importers.tflite.resampling import spread_for_transpose_conv
from tensorkiln.compiler.importers.tflite.scope import (
    Converter,
    Scope,
    codes,
    known,
    require_types,
    required_options,
)
from tensorkiln.tensors import Array


def _conv_2d(scope: Scope, op: Operator) -> Expr:
    return _convolution(scope, op, "Conv2DOptions", int8_weights(op.inputs[1], rank=4))


def _depthwise_conv_2d(scope: Scope, op: Operator) -> Expr:
    weights = int8_weights(op.inputs[1], rank=4)
    require(len(weights) == 1, "depthwise weights must have the shape [1, rows, columns, filters]")
    return _convolution(scope, op, "DepthwiseConv2DOptions", weights.transpose(3, 1, 2, 0))


def _convolution(scope: Scope, op: Operator, options_kind: str, weights: Array) -> Expr:
    options, (filters, *taps, depth) = required_options(op, options_kind), weights.shape
    dilation = options.DilationHFactor(), options.DilationWFactor()
    window = _window(op, options, taps, dilation, filters)
    is_grouping = window.channels % depth == 0 and filters % (window.channels // depth) == 0
    require(is_grouping, "the weights do not match the input's channels")
    return _conv(scope, scope[op.inputs[0]], op.inputs, op.result, window, weights, options)


def _transpose_conv(scope: Scope, op: Operator) -> Expr:
    _, filters, source, *bias = op.inputs
    weights, options = int8_weights(filters, rank=4), required_options(op, "TransposeConvOptions")
    spread, window = spread_for_transpose_conv(scope, op, source.zero_point)
    operands = [source, filters, *bias]
    return _conv(scope, spread, operands, op.result, window, weights[:, ::-1, ::-1], options)


def _fully_connected(scope: Scope, op: Operator) -> Expr:
    options, weights = op.options("FullyConnectedOptions"), int8_weights(op.inputs[1], rank=2)
    require(not (options and options.WeightsFormat()), "shuffled weights are not supported")
    filters, depth = weights.shape
    rows, rest = divmod(math.prod(op.inputs[0].shape), depth)
    fits = not rest and math.prod(op.result.shape) == rows * filters
    require(fits, "the weights do not match the input and the output")
    window, weights = Window.dense(rows, depth), weights.reshape(filters, 1, 1, depth)
    return _conv(scope, scope[op.inputs[0]], op.inputs, op.result, window, weights, options)


def _conv(
    scope: Scope,
    value: Expr,
    operands: Sequence[Tensor],
    result: Tensor,
    window: Window,
    weights: Array,
    options: Any,
) -> Expr:
    source, filters, *biases = operands
    require_types("int8 int16", source, result)
    sum_dtype = "int32" if source.dtype == "int8" else biases[0].dtype if biases else "int64"
    require(sum_dtype in ("int32", "int64"), f"a bias of {sum_dtype} is not supported")
    bias = known(biases[0]) if biases else np.zeros(len(weights), sum_dtype)
    require((bias.dtype.name, bias.size) == (sum_dtype, len(weights)), "the bias does not match")
    require(filters.scales.size in (1, len(weights)), "weights need one scale, or one a filter")
    reals = scale_products(source, filters) / result.scale
    layer = Conv(
        window,
        weights,
        bias.ravel().astype(np.int64),
        *factors(reals, len(weights)),
        source.zero_point,
        codes(result, options),
        source.dtype,
        sum_dtype,
    )
    return scope.emit.layer(layer, [value], result.dtype, result.shape)


def scale_products(source: Tensor, weights: Tensor) -> Array:
    return source.scale * weights.scales.astype(np.float64)


def int8_weights(tensor: Tensor, rank: int) -> Array:
    require_types("int8", tensor)
    require(len(tensor.shape) == rank, f"the weights must have {rank} axes")
    require(not tensor.zero_points.any(), "the weights' zero point must be 0")
    return known(tensor)


def _batch_matmul(scope: Scope, op: Operator) -> Expr:
    require_types("int8 int16", op.result)
    require_types(op.result.dtype, *op.inputs)
    options, emit, sides = op.options("BatchMatMulOptions"), scope.emit, []
    flips = (options.AdjX(), options.AdjY()) if options else (False, False)
    for tensor, is_flipped in zip(op.inputs, flips, strict=True):
        zero = constant(np.array(tensor.zero_point, np.int16))
        centred = relax.op.subtract(relax.op.astype(scope[tensor], "int16"), zero)
        *batch, rows, columns = range(len(tensor.shape))
        sides.append(
            relax.op.permute_dims(centred, [*batch, columns, rows]) if is_flipped else centred
        )
    sums = emit(
        relax.op.matmul(*sides, out_dtype="int32" if op.result.dtype == "int8" else "int64")
    )
    factor = Factor.nearest(op.inputs[0].scale * op.inputs[1].scale / op.result.scale)
    return emit.elementwise(
        "rescale", formulas.requantize(0, factor, codes(op.result)), [sums], op.result.dtype
    )


def _sum(scope: Scope, op: Operator, is_mean: bool) -> Expr:
    (source, axes), result, emit = op.inputs, op.result, scope.emit
    require_types("int8 int16", source, result)
    reduced = sorted({int(axis) % len(source.shape) for axis in known(axes).flat})
    count = math.prod(source.shape[axis] for axis in reduced)
    multiplier, shift = Factor.nearest(source.scale / result.scale)
    if is_mean:
        bits = min(count.bit_length() - 1, 32, 31 + shift)
        multiplier, shift = (multiplier << bits) // count, shift - bits
    sums = emit.sum(scope[source], reduced)
    formula = formulas.requantize(
        source.zero_point * count, Factor(multiplier, shift), codes(result)
    )
    return emit.reshape(emit.elementwise("rescale", formula, [sums], result.dtype), result.shape)


def _pool(scope: Scope, op: Operator, reduction: Literal["average", "max"]) -> Expr:
    source, result, options = op.inputs[0], op.result, required_options(op, "Pool2DOptions")
    require_types("int8 int16", source, result)
    require(source.is_quantized_like(result), "a pool's input and output must be quantized alike")
    taps = options.FilterHeight(), options.FilterWidth()
    layer = Pool(
        _window(op, options, taps, (1, 1), source.shape[-1]), reduction, codes(result, options)
    )
    return scope.emit.layer(layer, [scope[source]], result.dtype, result.shape)


def _softmax(scope: Scope, op: Operator) -> Expr:
    source, result = op.inputs[0], op.result
    require_types("int8 int16", source)
    require_types(f"{source.dtype} int16", result)
    require(source.shape == result.shape != (), "the shapes do not match")
    rows, depth = math.prod(source.shape[:-1]), source.shape[-1]
    real = required_options(op, "SoftmaxOptions").Beta() * source.scale
    layer: Softmax | Softmax16
    if source.dtype == "int16":
        require(0 < real < 1, "beta times the input's scale is out of range")
        zero, layer = 0, Softmax16(rows, depth, Factor.nearest(real / (10 / 65535)))
    else:
        require(real * 2**26 > 1, "beta times the input's scale is too small")
        factor = Factor.nearest(min(real * 2**26, 2.0**31 - 1))
        zero, layer = np.iinfo(result.dtype).min, Softmax(rows, depth, factor, result.dtype)
    span = result.scale * (np.iinfo(result.dtype).max + 1 - zero)
    require(result.zero_point == zero and abs(span - 1) < 1e-3, "the output must span [0, 1)")
    return scope.emit.layer(layer, [scope[source]], result.dtype, result.shape)


def _window(
    op: Operator, options: Any, taps: Sequence[int], dilation: Sequence[int], filters: int
) -> Window:
    require(len(op.inputs[0].shape) == 4, "the input must have four axes")
    batch, *image, channels = op.inputs[0].shape
    strides, same = (options.StrideH(), options.StrideW()), options.Padding() == tflite.Padding.SAME
    require(min(*taps, *strides, *dilation) > 0, "window, stride and dilation must be positive")
    rows, columns = (Axis.fitting(image[i], taps[i], strides[i], dilation[i], same) for i in (0, 1))
    require(rows.span * columns.span < 2**24, "the window is too large")
    expected = (batch, rows.outputs, columns.outputs, filters)
    require(op.result.shape == expected, f"the output's shape should be {list(expected)}")
    return Window(batch, rows, columns, channels)


CONVERTERS: dict[str, Converter] = {
    "AVERAGE_POOL_2D": lambda scope, op: _pool(scope, op, "average"),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _conv_2d,
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "FULLY_CONNECTED": _fully_connected,
    "MAX_POOL_2D": lambda scope, op: _pool(scope, op, "max"),
    "MEAN": lambda scope, op: _sum(scope, op, is_mean=True),
    "SOFTMAX": _softmax,
    "SUM": lambda scope, op: _sum(scope, op, is_mean=False),
    "TRANSPOSE_CONV": _transpose_conv,
}
