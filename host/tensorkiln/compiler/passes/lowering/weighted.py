"""Rules for quantized convolutions and matrix products."""

from dataclasses import replace

import numpy as np
from tvm import relax, topi

from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.fixed_point import OutputRange, factors, narrowed
from tensorkiln.compiler.ir.graph import Expr, Node, Tensor, require
from tensorkiln.compiler.ir.layers import Conv
from tensorkiln.compiler.ir.relax_bridge import emit, emit_te
from tensorkiln.compiler.ir.windows import Window
from tensorkiln.compiler.passes.lowering import formulas
from tensorkiln.compiler.passes.lowering.checks import (
    is_exact,
    largest_step,
    output_of,
    require_types,
    safe_factor,
)
from tensorkiln.errors import UnsupportedError
from tensorkiln.tensors import Array


def convolution(builder: Builder, node: Node) -> Tensor:
    return weighted(
        builder, node, node.operation.window, spread_input(builder, node), node.inputs[1]
    )


def dense(builder: Builder, node: Node) -> Tensor:
    return weighted(builder, node, *as_dense(builder, node))


def spread_input(builder: Builder, node: Node) -> Tensor:
    """With zeros between its pixels, for a transposed convolution."""
    source, steps = node.source, [1, *node.operation.spread, 1]
    if max(steps) == 1:
        return source
    spread: Tensor = emit_te(builder, lambda x: topi.nn.dilate(x, steps, source.zero_point), source)
    return spread


def as_dense(builder: Builder, node: Node) -> tuple[Window, Tensor, Tensor]:
    """The window, the input and the weights of the convolution that a dense layer is."""
    source, (filters, depth) = node.source, node.inputs[1].shape
    weights = builder.reshape(node.inputs[1], (filters, 1, 1, depth))
    return Window.dense(source.count // depth, depth), source, weights


def check_grouping(window: Window, weights: Tensor) -> None:
    filters, *_, depth = weights.shape
    is_grouping = window.channels % depth == 0 and filters % (window.channels // depth) == 0
    require(is_grouping, "the weights do not match the input's channels")


def int8_weights(weights: Tensor) -> tuple[Array, Array]:
    """The codes less their zero point, and each filter's scale."""
    if weights.quantization is None:
        raise UnsupportedError("its weights are not quantized")
    require(weights.has_scales_by_filter, "its weights need one scale, or one for each filter")
    centred = weights.known - weights.quantization.zero_points
    codes = centred.astype(np.int8)
    require(np.array_equal(codes, centred), "its weights, less their zero point, exceed int8")
    return codes, np.broadcast_to(weights.quantization.scales.ravel(), len(codes))


def weighted(
    builder: Builder, node: Node, window: Window, image: Tensor, weights: Tensor
) -> Tensor:
    source, result, (codes, scales) = node.source, node.result, int8_weights(weights)
    require_types("int8 int16", source, result)
    check_grouping(window, weights)
    units, output = source.scale * scales, output_of(node)
    bias = node.inputs[2] if node.inputs[2:] else None
    require(not bias or bias.count == len(codes), "the bias does not match the weights")
    sums = np.zeros(len(codes)) if not bias else _in_units(node, bias, units)
    rescaling = factors(units / result.scale, len(codes))
    layer = Conv(
        window, codes, sums.astype(np.int64), *rescaling, source.zero_point, output, source.dtype
    )
    if not is_exact(node):
        layer = _without_overflow(layer, units / result.scale)
    elif source.dtype == "int16" and (not bias or bias.dtype == "int64"):
        layer = _widened(layer, bits=15)
    return builder.layer(layer, [image])


def _in_units(node: Node, bias: Tensor, units: Array) -> Array:
    if is_exact(node):
        allowed = ("int32",) if node.source.dtype == "int8" else ("int32", "int64")
        require(bias.dtype in allowed, f"a bias of {bias.dtype} is not supported")
        return bias.known.ravel()
    steps = bias.real.ravel() / units
    require(np.all(np.abs(steps) < 2**44), "its bias is too large for its scales")
    loss = np.abs(steps - np.rint(steps)) * units / node.result.scale
    require(loss.max() <= 0.25, "its bias is finer than the steps of its sums")
    return np.asarray(np.rint(steps))


def _without_overflow(layer: Conv, reals: Array) -> Conv:
    """Proves that no sum wraps, with 64 bits for them if 32 are too few."""
    largest = np.abs(layer.accumulator_range()).max(axis=0)
    require(np.all(largest * reals < 2**30), "its scales are too far apart")
    products = np.abs(layer.matrix).sum(axis=1) * -np.iinfo(layer.input_dtype).min
    if not layer.may_overflow().any() and products.max() < 2**31:
        return layer
    return _widened(layer, bits=min(61 - int(largest.max()).bit_length(), 30))


def _widened(layer: Conv, bits: int) -> Conv:
    multipliers, shifts = narrowed(layer.multipliers, layer.shifts, bits)
    require(shifts.min() > 0, "its scales are too far apart")
    return replace(layer, multipliers=multipliers, shifts=shifts, sum_dtype="int64")


def matmul(builder: Builder, node: Node) -> Tensor:
    (a, b), dtype = node.inputs, node.result.dtype
    require_types("int8 int16", a, b, node.result)
    largest = a.shape[-1] * largest_step(a) * largest_step(b)
    require(is_exact(node) or dtype == "int8", "it has no integer kernel for int16")
    factor = safe_factor(node, a.scale * b.scale / node.result.scale, largest)

    def sums(*sides: Expr) -> Expr:
        centred = (
            relax.op.astype(side, "int16") - relax.const(tensor.zero_point, "int16")
            for side, tensor in zip(sides, node.inputs, strict=True)
        )
        return relax.op.matmul(*centred, out_dtype="int32" if dtype == "int8" else "int64")

    recipe = formulas.requantize(0, factor, OutputRange.of(node.result))
    return builder.elementwise("rescale", recipe, [emit(builder, sums, a, b)], dtype)
