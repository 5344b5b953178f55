"""Rules for operators on plain numbers. Each returns None for a form that it leaves to TVM."""

import math

import numpy as np

from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import UNLIMITED, Node, Tensor, require
from tensorkiln.compiler.ir.layers import FloatConv, Pool
from tensorkiln.compiler.ir.windows import Axis, Window
from tensorkiln.compiler.passes.lowering.weighted import as_dense, check_grouping, product


def convolution(builder: Builder, node: Node) -> Tensor | None:
    window = node.operation.window
    return _weighted(builder, node, window, *node.inputs[:2]) if _has_layer(node) else None


def dense(builder: Builder, node: Node) -> Tensor | None:
    return _weighted(builder, node, *as_dense(builder, node)) if _has_layer(node) else None


def matmul(builder: Builder, node: Node) -> Tensor | None:
    are_float = all(t.dtype == "float32" and t.count and t.data is None for t in node.inputs)
    is_plain = are_float and node.operation.limits == UNLIMITED
    return product(builder, *node.inputs) if is_plain else None


def _has_layer(node: Node) -> bool:
    are_float = all(t.dtype == "float32" and t.count for t in node.inputs + node.outputs)
    return are_float and all(each.data is not None for each in node.inputs[1:])


def _weighted(
    builder: Builder, node: Node, window: Window, source: Tensor, weights: Tensor
) -> Tensor:
    """The weights stay as the file stores them, if a kernel can widen that form."""
    check_grouping(window, weights)
    filters, stored, scales = weights.shape[0], weights.stored or weights, None
    bias = node.inputs[2].known.ravel() if node.inputs[2:] else np.zeros(filters, np.float32)
    require(bias.size == filters, "the bias does not match the weights")
    if quantization := stored.quantization:
        if (
            stored.has_scales_by_filter
            and stored.dtype == "int8"
            and not quantization.zero_points.any()
        ):
            scales = np.broadcast_to(quantization.scales.ravel(), filters).astype(np.float32)
        else:
            stored = weights
    elif not np.isfinite(stored.known).all():
        stored = weights
    layer = FloatConv(window, stored.known, bias, node.operation.limits, scales=scales)
    return builder.layer(layer, [source])


def pooling(builder: Builder, node: Node) -> Tensor:
    pool, dtype = node.operation, node.source.dtype
    is_codes = dtype in ("int8", "uint8", "int16") and pool.reduction == "max"
    require(dtype == "float32" or is_codes, f"it is not supported on {dtype}")
    limits = (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if is_codes else pool.limits
    layer = Pool(pool.window, pool.reduction, dtype, limits, pool.counts_padding)
    return builder.layer(layer, node.inputs)


def reduce(builder: Builder, node: Node) -> Tensor | None:
    """The mean of each channel of an image is a pool, which can stream."""
    shape, axes = node.source.shape, node.operation.axes
    is_over_pixels = axes == tuple(range(1, len(shape) - 1)) != () and node.source.count
    if node.operation.function != "mean" or node.source.dtype != "float32" or not is_over_pixels:
        return None
    rows, columns = (Axis(size, 1, size) for size in (shape[1], math.prod(shape[2:-1])))
    layer = Pool(Window(shape[0], rows, columns, shape[-1]), "average", "float32", UNLIMITED)
    return builder.layer(layer, node.inputs)
