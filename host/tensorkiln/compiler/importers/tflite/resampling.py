"""Operators that change an image's resolution: resizing and transposed convolution."""

from typing import Any

import numpy as np
import tflite
from tvm import relax, te, tirx, topi

from tensorkiln.compiler.importers.emitter import require, shape_of
from tensorkiln.compiler.importers.graph import Expr, constant
from tensorkiln.compiler.importers.layers import Axis, Window
from tensorkiln.compiler.importers.tflite.reader import Operator
from tensorkiln.compiler.importers.tflite.scope import (
    Converter,
    Scope,
    activation_limits,
    require_types,
    required_options,
)
from tensorkiln.tensors import round_half_away


def _resize_nearest(scope: Scope, op: Operator) -> Expr:
    options, value = op.options("ResizeNearestNeighborOptions"), scope[op.inputs[0]]
    corners, centres = (options.AlignCorners(), options.HalfPixelCenters()) if options else (0, 0)
    for axis in (1, 2):
        old, new = op.inputs[0].shape[axis], op.result.shape[axis]
        less = corners and new > 1
        ratio = np.float32(old - less) / np.float32(new - less)
        places = (np.arange(new, dtype=np.float32) + np.float32(centres / 2)) * ratio
        nearest = (round_half_away(places) if corners else np.floor(places)).clip(0, old - 1)
        value = scope.emit(relax.op.take(value, constant(nearest.astype(np.int32)), axis))
    return value


def resize_bilinear_codes(scope: Scope, op: Operator) -> Expr:
    """In 10-bit fixed point along each axis."""
    source, options = op.inputs[0], op.options("ResizeBilinearOptions")
    require_types("int8", source, op.result)
    corners, centres = (options.AlignCorners(), options.HalfPixelCenters()) if options else (0, 0)

    def neighbours(axis: int, i: Any) -> list[tuple[Any, Any]]:
        less = corners and op.result.shape[axis] > 1
        old, new = source.shape[axis] - less, op.result.shape[axis] - less
        ratio, last = (1024 * old + new // 2) // new, source.shape[axis] - 1
        place = i * ratio + (ratio // 2 - 512) * centres
        low, high = tirx.max(place, 0) // 1024, tirx.min(tirx.max(place + 1023, 0) // 1024, last)
        share = (place - 1024 * low).astype("int32")
        return [(tirx.min(low, last), 1024 - share), (high, share)]

    def compute(image: Any) -> Any:
        def weighted(n: Any, y: Any, x: Any, c: Any) -> Any:
            pairs = [(row, column) for row in neighbours(1, y) for column in neighbours(2, x)]
            return sum(image[n, r, q, c].astype("int32") * a * b for (r, a), (q, b) in pairs)

        sums = te.compute(op.result.shape, weighted, "weighted")
        return te.compute(
            sums.shape,
            lambda *at: (sums[at] + 2**19 - (sums[at] < 0).astype("int32") >> 20).astype("int8"),
        )

    return scope.emit.te(compute, scope[source])


def spread_for_transpose_conv(scope: Scope, op: Operator, zero: int) -> tuple[Expr, Window]:
    """With zeros between its pixels, the input needs only a plain convolution, flipped."""
    weights, source, options = (
        op.inputs[1],
        op.inputs[2],
        required_options(op, "TransposeConvOptions"),
    )
    strides, same = (options.StrideH(), options.StrideW()), options.Padding() == tflite.Padding.SAME
    (batch, *_, channels), filters = source.shape, weights.shape[0]
    require(min(strides) > 0 and weights.shape[3] == channels, "the weights do not match the input")
    require(op.result.shape[::3] == (batch, filters), "the weights do not match the output")
    spread = scope.emit.te(lambda x: topi.nn.dilate(x, [1, *strides, 1], zero), scope[source])
    axes = []
    for axis, stride in enumerate(strides, 1):
        outputs, taps = op.result.shape[axis], weights.shape[axis]
        padding = taps - 1 - Axis.fitting(outputs, taps, stride, 1, same).padding
        axes.append(Axis(shape_of(spread)[axis], outputs, taps, padding=padding))
    return spread, Window(batch, axes[0], axes[1], channels)


def _float_transpose_conv(scope: Scope, op: Operator) -> Expr:
    (spread, window), emit = spread_for_transpose_conv(scope, op, 0), scope.emit
    axes = window.rows, window.columns
    after = [axis.outputs + axis.taps - 1 - axis.size - axis.padding for axis in axes]
    require(min(after) >= 0, "the output is too small for the input")
    weights = relax.op.flip(relax.op.flip(scope.real(op.inputs[1]), 1), 2)
    value = relax.op.nn.conv2d(
        spread,
        relax.op.permute_dims(weights, [1, 2, 3, 0]),
        padding=[*(axis.padding for axis in axes), *after],
        data_layout="NHWC",
        kernel_layout="HWIO",
    )
    for bias in op.inputs[3:]:
        value = relax.op.add(value, scope[bias])
    return emit(relax.op.clip(value, *activation_limits(op.options("TransposeConvOptions"))))


CONVERTERS: dict[str, Converter] = {"RESIZE_NEAREST_NEIGHBOR": _resize_nearest}
FLOAT_CONVERTERS: dict[str, Converter] = {"TRANSPOSE_CONV": _float_transpose_conv}
