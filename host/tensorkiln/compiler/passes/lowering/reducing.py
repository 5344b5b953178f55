"""Rules for quantized operators that combine neighbours: pools, sums and resizing."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.fixed_point import Factor, OutputRange
from tensorkiln.compiler.ir.graph import Node, Quantization, Tensor, require
from tensorkiln.compiler.ir.layers import PixelSum
from tensorkiln.compiler.ir.matrix_layers import RowReduction
from tensorkiln.compiler.ir.operators import Pooling, Reduce, ResizeBilinear
from tensorkiln.compiler.ir.window_layers import Pool
from tensorkiln.compiler.passes.lowering import formulas
from tensorkiln.compiler.passes.lowering.checks import (
    is_exact,
    largest_step,
    output_of,
    require_types,
    safe_factor,
)
from tensorkiln.compiler.passes.lowering.pointwise import requantized
from tensorkiln.compiler.passes.lowering.weighted import weighted
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit, emit_te


def pooling(builder: Builder, node: Node[Pooling]) -> Tensor:
    pool, source, result, window = node.operation, node.source, node.result, node.operation.window
    require_types("int8 int16" if is_exact(node) else "int8 uint8 int16", source, result)
    is_even = pool.reduction == "average" and (pool.counts_padding or not window.is_padded)
    if is_even and not is_exact(node):  # a depthwise convolution rounds once, whatever the scales
        ones = np.ones((window.channels, window.rows.taps, window.columns.taps, 1), np.int8)
        weights = Tensor.constant(ones, Quantization.of(1 / window.taps))
        return weighted(builder, node, window, source, weights)
    if is_exact(node):
        is_alike = source.is_quantized_nearly_like(result)
        require(is_alike, "a pool's input and output must be quantized alike")
    codes = output_of(node) if is_exact(node) else OutputRange.of(source)
    layer = Pool(window, pool.reduction, source.dtype, (codes.low, codes.high))
    pooled = builder.layer(layer, [source])
    if is_exact(node) or source.is_quantized_like(result):
        return pooled
    require(result.scale >= source.scale, "its result is finer than the means of its codes")
    return requantized(
        builder, replace(node, inputs=(builder.reinterpret(pooled, source.like(result.shape)),))
    )


def reduce(builder: Builder, node: Node[Reduce]) -> Tensor | None:
    source, result, function, axes = (
        node.source,
        node.result,
        node.operation.function,
        node.operation.axes,
    )
    if node.operation.selected(1):
        return None
    require_types("int8 int16", source, result)
    count, real = math.prod(source.shape[axis] for axis in axes), source.scale / result.scale
    factor = safe_factor(
        node, real / count if function == "mean" else real, count * largest_step(source)
    )
    if function == "mean" and is_exact(node):  # it divides the rounded multiplier
        multiplier, shift = Factor.nearest(real)
        bits = min(count.bit_length() - 1, 32, 31 + shift)
        factor = Factor((multiplier << bits) // count, shift - bits)
    channels = math.prod(source.shape[max(axes, default=-1) + 1 :])
    if count * channels == source.count and (channels > 1 or count == 1):
        sums = builder.layer(PixelSum(count, channels, source.dtype), [source])
    elif math.prod(source.shape[min(axes, default=0) :]) == count:
        layer = RowReduction(source.count // count, count, source.dtype, "sum")
        sums = builder.layer(layer, [source])
    else:
        sums = emit(builder, lambda x: ops.sum(ops.astype(x, "int32"), list(axes)), source)
    recipe = formulas.requantize(source.zero_point * count, factor, output_of(node))
    return builder.elementwise("rescale", recipe, [sums], result.dtype)


def resize_bilinear(builder: Builder, node: Node[ResizeBilinear]) -> Tensor:
    """In 10-bit fixed point along each axis."""
    source, result, resize = node.source, node.result, node.operation
    require_types("int8", source, result)

    def neighbours(axis: int, i: Any) -> list[tuple[Any, Any]]:
        less = resize.aligns_corners and result.shape[axis] > 1
        old, new = source.shape[axis] - less, result.shape[axis] - less
        ratio, last = (1024 * old + new // 2) // new, source.shape[axis] - 1
        place = i * ratio + (ratio // 2 - 512) * resize.centres_pixels
        low, high = tirx.max(place, 0) // 1024, tirx.min(tirx.max(place + 1023, 0) // 1024, last)
        share = (place - 1024 * low).astype("int32")
        return [(tirx.min(low, last), 1024 - share), (high, share)]

    def compute(image: Any) -> Any:
        def blended(n: Any, y: Any, x: Any, c: Any) -> Any:
            pairs = [(row, column) for row in neighbours(1, y) for column in neighbours(2, x)]
            return sum(image[n, r, q, c].astype("int32") * a * b for (r, a), (q, b) in pairs)

        sums = ops.compute(result.shape, blended, "blended")
        return ops.compute(
            sums.shape,
            lambda *at: (sums[at] + 2**19 - (sums[at] < 0).astype("int32") >> 20).astype("int8"),
        )

    return emit_te(builder, compute, source)  # type: ignore[no-any-return]
