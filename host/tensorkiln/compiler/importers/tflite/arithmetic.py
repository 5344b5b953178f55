"""The operators that compute, in float and on quantized tensors alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from ai_edge_litert import schema_py_generated as tflite

from tensorkiln.compiler.importers.tflite.reader import FileOperator
from tensorkiln.compiler.importers.tflite.scope import (
    Converter,
    Scope,
    activation_limits,
    known,
    required_options,
)
from tensorkiln.compiler.ir import operators
from tensorkiln.compiler.ir.graph import Tensor, axis_of, broadcast, require
from tensorkiln.compiler.ir.operators import Normalize, Operator, Pointwise
from tensorkiln.compiler.ir.windows import Axis, Window


def _on_elements(operator: Operator, scope: Scope, op: FileOperator) -> Tensor:
    inputs = scope.operands(op)
    return scope.compute(op, operator, inputs, broadcast(*(x.shape for x in inputs)))


def _activated(function: str, options: str, scope: Scope, op: FileOperator) -> Tensor:
    limits = activation_limits(op.options(options))
    return _on_elements(Pointwise(function, limits=limits), scope, op)


def _convert(scope: Scope, op: FileOperator) -> Tensor:
    source = scope[op.inputs[0]]
    if source.data is not None and op.result.dtype == "float32":
        return source.widened()
    return scope.compute(op, operators.Convert(), [source], source.shape)


def _gelu(scope: Scope, op: FileOperator) -> Tensor:
    options = op.options("GeluOptions")
    function = "nn.gelu_tanh" if options and options.Approximate() else "nn.gelu"
    return _on_elements(Pointwise(function), scope, op)


def _leaky_relu(scope: Scope, op: FileOperator) -> Tensor:
    alpha = required_options(op, "LeakyReluOptions").Alpha()
    return _on_elements(Pointwise("leaky_relu", (alpha,)), scope, op)


def _normalize(
    function: Literal["l2", "log_softmax", "softmax"], scope: Scope, op: FileOperator
) -> Tensor:
    gain = required_options(op, "SoftmaxOptions").Beta() if function == "softmax" else 1
    rank, limits = len(op.inputs[0].shape), activation_limits(op.options("L2NormOptions"))
    require(rank, "its input needs an axis")
    return _on_elements(Normalize(rank - 1, function, gain, limits=limits), scope, op)


def _window(image: Tensor, options: Any, taps: Sequence[int], dilation: Sequence[int]) -> Window:
    require(len(image.shape) == 4, "the input must have four axes")
    batch, *sizes, channels = image.shape
    strides, same = (options.StrideH(), options.StrideW()), options.Padding() == tflite.Padding.SAME
    require(min(*taps, *strides, *dilation) > 0, "window, stride and dilation must be positive")
    rows, columns = (Axis.fitting(sizes[i], taps[i], strides[i], dilation[i], same) for i in (0, 1))
    require(rows.span * columns.span < 2**24, "the window is too large")
    require(min(rows.outputs, columns.outputs) > 0, "the window is larger than the input")
    return Window(batch, rows, columns, channels)


def _convolution(kind: str, scope: Scope, op: FileOperator) -> Tensor:
    """The shapes overrule a depthwise one's depth_multiplier."""
    (image, weights, *bias), options = scope.operands(op), required_options(op, kind)
    require(len(weights.shape) == 4, "the weights must have four axes")
    if kind == "DepthwiseConv2DOptions":
        require(weights.shape[0] == 1, "depthwise weights must be [1, rows, columns, filters]")
        weights = scope.builder.transpose(weights, (3, 1, 2, 0))
    filters, *taps, _ = weights.shape
    window = _window(image, options, taps, (options.DilationHFactor(), options.DilationWFactor()))
    convolution = operators.Convolution(window, limits=activation_limits(options))
    return scope.compute(op, convolution, [image, weights, *bias], window.result_shape(filters))


def _transpose_conv(scope: Scope, op: FileOperator) -> Tensor:
    (_, weights, image, *bias) = scope.operands(op)
    options = required_options(op, "TransposeConvOptions")
    strides, same = (options.StrideH(), options.StrideW()), options.Padding() == tflite.Padding.SAME
    require(min(strides) > 0, "the strides must be positive")
    axes = []
    for axis, stride in enumerate(strides, 1):
        outputs, taps = op.result.shape[axis], weights.shape[axis]
        padding = taps - 1 - Axis.fitting(outputs, taps, stride, 1, same).padding
        axes.append(Axis((image.shape[axis] - 1) * stride + 1, outputs, taps, padding=padding))
        weights = scope.builder.along(weights, axis, range(taps)[::-1])
    window = Window(image.shape[0], axes[0], axes[1], image.shape[3])
    convolution = operators.Convolution(window, strides, limits=activation_limits(options))
    shape = window.result_shape(weights.shape[0])
    return scope.compute(op, convolution, [image, weights, *bias], shape)


def _pool(reduction: Literal["average", "max"], scope: Scope, op: FileOperator) -> Tensor:
    image, options = scope[op.inputs[0]], required_options(op, "Pool2DOptions")
    window = _window(image, options, (options.FilterHeight(), options.FilterWidth()), (1, 1))
    pooling = operators.Pooling(window, reduction, limits=activation_limits(options))
    return scope.compute(op, pooling, [image], window.result_shape(window.channels))


def _fully_connected(scope: Scope, op: FileOperator) -> Tensor:
    (source, weights, *bias), options = scope.operands(op), op.options("FullyConnectedOptions")
    require(not (options and options.WeightsFormat()), "shuffled weights are not supported")
    require(weights.count, "the weights must not be empty")
    filters, depth = weights.shape
    rows = scope.builder.reshape(source, (source.count // depth, depth))
    dense = operators.Dense(limits=activation_limits(options))
    result = scope.compute(op, dense, [rows, weights, *bias], (rows.shape[0], filters))
    return scope.builder.reshape(result, op.result.shape)


def _batch_matmul(scope: Scope, op: FileOperator) -> Tensor:
    options, sides = op.options("BatchMatMulOptions"), []
    flips = (options.AdjX(), options.AdjY()) if options else (False, False)
    for side, is_flipped in zip(scope.operands(op), flips, strict=True):
        *batch, rows, columns = range(len(side.shape))
        sides.append(scope.builder.transpose(side, [*batch, columns, rows]) if is_flipped else side)
    a, b = (side.shape for side in sides)
    shape = (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])
    return scope.compute(op, operators.MatMul(), sides, shape)


def _reduce(function: str, scope: Scope, op: FileOperator) -> Tensor:
    source = scope[op.inputs[0]]
    axes = tuple(sorted({axis_of(source.shape, axis) for axis in known(op.inputs[1]).flat}))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    result = scope.compute(op, operators.Reduce(function, axes), [source], shape)
    return scope.builder.reshape(result, op.result.shape)


def resize_bilinear(scope: Scope, op: FileOperator) -> Tensor:
    options = op.options("ResizeBilinearOptions")
    corners, centres = (options.AlignCorners(), options.HalfPixelCenters()) if options else (0, 0)
    resize = operators.ResizeBilinear(bool(corners), bool(centres))
    return scope.compute(op, resize, [scope[op.inputs[0]]], op.result.shape)


def in_float(scope: Scope, op: FileOperator) -> Tensor:
    """For a quantized operator that TensorFlow Lite Micro has only in float."""
    inputs, function = scope.operands(op), {"NEG": "negative", "POW": "power"}.get(op.kind)
    shape = broadcast(*(x.shape for x in inputs))
    return scope.compute_real(op, Pointwise(function or op.kind.lower()), inputs, shape)


_CLIP = Pointwise("clip")
_POINTWISE = {
    "LOGISTIC": Pointwise("sigmoid"),
    "RELU": replace(_CLIP, limits=(0, math.inf)),
    "RELU6": replace(_CLIP, limits=(0, 6)),
    "RELU_0_TO_1": replace(_CLIP, limits=(0, 1)),
    "RELU_N1_TO_1": replace(_CLIP, limits=(-1, 1)),
} | {
    kind: Pointwise(kind.lower())
    for kind in """ABS ELU EQUAL EXP GREATER GREATER_EQUAL HARD_SWISH LESS LESS_EQUAL LOG NOT_EQUAL
    PRELU RSQRT SQUARED_DIFFERENCE TANH""".split()
}
CONVERTERS: dict[str, Converter] = {
    "ADD": partial(_activated, "add", "AddOptions"),
    "AVERAGE_POOL_2D": partial(_pool, "average"),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": partial(_convolution, "Conv2DOptions"),
    "DEPTHWISE_CONV_2D": partial(_convolution, "DepthwiseConv2DOptions"),
    "DEQUANTIZE": _convert,
    "DIV": partial(_activated, "divide", "DivOptions"),
    "FULLY_CONNECTED": _fully_connected,
    "GELU": _gelu,
    "L2_NORMALIZATION": partial(_normalize, "l2"),
    "LEAKY_RELU": _leaky_relu,
    "LOG_SOFTMAX": partial(_normalize, "log_softmax"),
    "MAX_POOL_2D": partial(_pool, "max"),
    "MEAN": partial(_reduce, "mean"),
    "MUL": partial(_activated, "multiply", "MulOptions"),
    "QUANTIZE": _convert,
    "SOFTMAX": partial(_normalize, "softmax"),
    "SUB": partial(_activated, "subtract", "SubOptions"),
    "SUM": partial(_reduce, "sum"),
    "TRANSPOSE_CONV": _transpose_conv,
    **{kind: partial(_on_elements, operator) for kind, operator in _POINTWISE.items()},
}
