"""Operators on plain numbers that TVM's importer misreads, or refuses in ordinary forms."""

import math
from typing import Any

import numpy as np
import tflite
from tvm import relax

from tensorkiln.compiler.importers import scans
from tensorkiln.compiler.importers.emitter import require
from tensorkiln.compiler.importers.graph import Expr, constant
from tensorkiln.compiler.importers.layers import Axis
from tensorkiln.compiler.importers.tflite.general import convert_with_tvm
from tensorkiln.compiler.importers.tflite.reader import Operator
from tensorkiln.compiler.importers.tflite.scope import (
    Converter,
    Scope,
    activation_limits,
    known,
    required_options,
)


def _activated(scope: Scope, value: Expr, options: Any) -> Expr:
    limits = activation_limits(options)
    return scope.emit(value if np.isinf(limits).all() else relax.op.clip(value, *limits))


def _convolution(scope: Scope, op: Operator, is_depthwise: bool) -> Expr:
    """The bias is optional, and the shapes overrule depth_multiplier."""
    source, filters, *biases = op.inputs
    options = required_options(op, "DepthwiseConv2DOptions" if is_depthwise else "Conv2DOptions")
    strides, same = (options.StrideH(), options.StrideW()), options.Padding() == tflite.Padding.SAME
    dilation = options.DilationHFactor(), options.DilationWFactor()
    require(min(*strides, *dilation) > 0, "stride and dilation must be positive")
    axes = [
        Axis.fitting(size, taps, stride, gap, same)
        for size, taps, stride, gap in zip(
            source.shape[1:3], filters.shape[1:3], strides, dilation, strict=True
        )
    ]
    after = [max((a.outputs - 1) * a.stride + a.span - a.size - a.padding, 0) for a in axes]
    value = relax.op.nn.conv2d(
        scope[source],
        relax.op.permute_dims(scope.real(filters), [1, 2, 0, 3] if is_depthwise else [1, 2, 3, 0]),
        strides,
        [*(axis.padding for axis in axes), *after],
        dilation,
        groups=source.shape[3] // filters.shape[0 if is_depthwise else 3],
        data_layout="NHWC",
        kernel_layout="HWIO",
    )
    for bias in biases:
        value = relax.op.add(value, scope.real(bias))
    return _activated(scope, value, options)


def _batch_matmul(scope: Scope, op: Operator) -> Expr:
    options, sides = op.options("BatchMatMulOptions"), []
    flips = (options.AdjX(), options.AdjY()) if options else (False, False)
    for tensor, is_flipped in zip(op.inputs, flips, strict=True):
        value, (*batch, rows, columns) = scope.real(tensor), range(len(tensor.shape))
        sides.append(relax.op.permute_dims(value, [*batch, columns, rows]) if is_flipped else value)
    return scope.emit(relax.op.matmul(*sides))


def _bucketize(scope: Scope, op: Operator) -> Expr:
    """A value on a boundary belongs to the bucket above."""
    options, source = required_options(op, "BucketizeOptions"), op.inputs[0]
    boundaries = [options.Boundaries(i) for i in range(options.BoundariesLength())]
    dtype = "float64" if source.dtype == "float64" else "float32"
    column = relax.op.expand_dims(relax.op.astype(scope[source], dtype), -1)
    reached = relax.op.logical_not(relax.op.less(column, constant(np.array(boundaries, dtype))))
    return scope.emit(relax.op.sum(relax.op.astype(reached, "int32"), -1))


def _cumsum(scope: Scope, op: Operator) -> Expr:
    (source, axis), options = op.inputs, op.options("CumsumOptions")
    exclusive, reverse = (options.Exclusive(), options.Reverse()) if options else (False, False)
    return scans.running_sum(scope.emit, scope[source], known(axis).item(), exclusive, reverse)


def _embedding_lookup(scope: Scope, op: Operator) -> Expr:
    rows, table = op.inputs
    return scope.emit(relax.op.take(scope.real(table), scope[rows], 0))


def _gather(scope: Scope, op: Operator) -> Expr:
    """Each item of the batch axes has indices of its own."""
    (source, places), options, emit = op.inputs, op.options("GatherOptions"), scope.emit
    axis, shared = (options.Axis(), options.BatchDims()) if options else (0, 0)
    if not shared:
        return convert_with_tvm(scope, op)
    axis += len(source.shape) * (axis < 0)
    shared += len(places.shape) * (shared < 0)
    fits = 0 <= shared <= axis and source.shape[:shared] == places.shape[:shared]
    require(fits, "batch_dims does not match the shapes")
    before, own, after = source.shape[:axis], places.shape[shared:], source.shape[axis + 1 :]
    count = math.prod(own)
    thin = (*before[:shared], *[1] * (axis - shared), count, *[1] * len(after))
    spread = relax.op.broadcast_to(emit.reshape(scope[places], thin), (*before, count, *after))
    picked = emit(relax.op.gather_elements(scope[source], spread, axis))
    return emit.reshape(picked, (*before, *own, *after))


def _gather_nd(scope: Scope, op: Operator) -> Expr:
    source, places = op.inputs
    return scope.emit(relax.op.gather_nd(scope[source], relax.op.astype(scope[places], "int64")))


def _gelu(scope: Scope, op: Operator) -> Expr:
    options = op.options("GeluOptions")
    gelu = relax.op.nn.gelu_tanh if options and options.Approximate() else relax.op.nn.gelu
    return scope.emit(gelu(scope[op.inputs[0]]))


def _l2_normalization(scope: Scope, op: Operator) -> Expr:
    x = scope[op.inputs[0]]
    norm = relax.op.sqrt(relax.op.sum(x * x, -1, keepdims=True))
    least = constant(np.array(1e-6, np.float32))
    return _activated(scope, x / relax.op.maximum(norm, least), op.options("L2NormOptions"))


def _reverse(scope: Scope, op: Operator) -> Expr:
    value = scope[op.inputs[0]]
    for axis in known(op.inputs[1]).flat:
        value = scope.emit(relax.op.flip(value, int(axis)))
    return value


def _scatter_nd(scope: Scope, op: Operator) -> Expr:
    """Updates of one place add up."""
    places, updates, sizes = op.inputs
    zeros = relax.op.zeros(known(sizes).tolist(), updates.dtype)
    return scope.emit(relax.op.scatter_nd(zeros, scope[places], scope[updates], "add"))


def _select(scope: Scope, op: Operator) -> Expr:
    """Unlike in SELECT_V2, a condition of one axis chooses along the first."""
    condition, chosen, other = op.inputs
    shape = condition.shape + (1,) * (len(chosen.shape) - len(condition.shape))
    truths = scope.emit.reshape(scope[condition], shape)
    return scope.emit(relax.op.where(truths, scope[chosen], scope[other]))


def _top(scope: Scope, op: Operator) -> list[Expr]:
    source, count = op.inputs
    return scans.top(scope.emit, scope[source], known(count).item(), axis=-1, largest=True)


CONVERTERS: dict[str, Converter] = {
    "BATCH_MATMUL": _batch_matmul,
    "BUCKETIZE": _bucketize,
    "CONV_2D": lambda scope, op: _convolution(scope, op, is_depthwise=False),
    "CUMSUM": _cumsum,
    "DEPTHWISE_CONV_2D": lambda scope, op: _convolution(scope, op, is_depthwise=True),
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "GELU": _gelu,
    "L2_NORMALIZATION": _l2_normalization,
    "REVERSE_V2": _reverse,
    "SCATTER_ND": _scatter_nd,
    "SELECT": _select,
    "TOPK_V2": _top,
}
