"""Float ONNX operators on dequantized inputs, as integer layers. Each may decline with None."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax

from tensorkiln.compiler.importers import formulas
from tensorkiln.compiler.importers.emitter import Emitter
from tensorkiln.compiler.importers.fixed_point import Factor, factors
from tensorkiln.compiler.importers.graph import constant
from tensorkiln.compiler.importers.layers import Axis, Codes, Conv, Pool, Softmax, Window
from tensorkiln.compiler.importers.onnx.coded import Coded, Pending
from tensorkiln.tensors import Array, Shape


@dataclass(frozen=True)
class Weights:
    """A dequantized constant."""

    centred: Array  # the codes less the zero point
    scales: Array  # broadcast against them

    @property
    def real(self) -> Array:
        return np.asarray(self.centred * self.scales)


@dataclass(frozen=True)
class Call:
    emit: Emitter
    operands: list[Any]  # each Coded, Pending, Weights, a constant array, or None if computed
    attributes: dict[str, Any]
    shape: Shape  # of the result
    opset: int


def requantized(emit: Emitter, source: Coded, scale: float, codes: Codes) -> Coded:
    if (source.scale, source.zero_point, -128, 127) == (
        scale,
        codes.zero_point,
        codes.low,
        codes.high,
    ):
        return source
    formula = formulas.requantize(source.zero_point, Factor.nearest(source.scale / scale), codes)
    return source.like(emit, emit.elementwise("requantize", formula, [source.stored], "int8"))


def _window(call: Call, taps: Sequence[int]) -> Window | None:
    """One or two spatial axes. The result's shape tells what follows the last element."""
    source, attributes, count = call.operands[0], call.attributes, len(taps)
    if not isinstance(source, Coded) or count > 2:
        return None
    strides, dilations = (attributes.get(name, [1] * count) for name in ("strides", "dilations"))
    axes, mode = [Axis(1, 1)] * (2 - count), attributes.get("auto_pad", b"NOTSET")
    for i in range(count):
        axis = Axis(source.shape[2 + i], call.shape[2 + i], taps[i], strides[i], dilations[i])
        total = max((axis.outputs - 1) * axis.stride + axis.span - axis.size, 0)
        explicit = attributes.get("pads", [0] * count)[i]
        padding = {b"SAME_UPPER": total // 2, b"SAME_LOWER": -(-total // 2)}.get(mode, explicit)
        axes.append(replace(axis, padding=padding))
    return Window(source.shape[0], axes[0], axes[1], source.shape[1])


def _weighted(
    call: Call, window: Window, weights: Weights, bias: Any, place: Callable[[Conv], Coded]
) -> Pending | None:
    """`weights` are [filter, row, column, channel]."""
    source, filters = call.operands[0], len(weights.centred)
    is_by_filter = weights.scales.size in (1, weights.scales.shape[0]) and np.all(
        weights.scales > 0
    )
    if not is_by_filter or not np.array_equal(weights.centred, weights.centred.astype(np.int8)):
        return None
    units = source.scale * np.broadcast_to(weights.scales.ravel(), filters)
    real = bias.real if isinstance(bias, Weights) else bias
    if not isinstance(real, np.ndarray) or real.size not in (1, filters):
        return None
    sums = np.rint(real.ravel() / units)
    if np.abs(sums).max() >= 2**31:
        return None

    def compute(scale: float, codes: Codes) -> Coded:
        rescaling = factors(units / scale, filters)
        data = weights.centred.astype(np.int8)
        return place(
            Conv(window, data, sums.astype(np.int64), *rescaling, source.zero_point, codes)
        )

    return Pending(compute)


def _on_image(call: Call, layer: Conv | Pool) -> Coded:
    emit, (batch, channels, *image) = call.emit, call.shape
    source = call.operands[0].with_channels_last(emit)
    return Coded.channels_last(emit, emit.layer(layer, [source], "int8", (batch, *image, channels)))


def _conv(call: Call) -> Pending | None:
    _, weights, bias = [*call.operands, np.zeros(1)][:3]
    if not isinstance(weights, Weights) or not (window := _window(call, weights.centred.shape[2:])):
        return None
    flat = (
        array[:, :, None] if array.ndim == 3 else array
        for array in (weights.centred, weights.scales)
    )
    ordered = Weights(*(array.transpose(0, 2, 3, 1) for array in flat))
    return _weighted(call, window, ordered, bias, lambda layer: _on_image(call, layer))


def _dense(call: Call) -> Pending | None:
    (source, weights, bias), attributes = [*call.operands, np.zeros(1)][:3], call.attributes
    is_plain = (
        not attributes.get("transA")
        and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
    )
    if not (isinstance(source, Coded) and isinstance(weights, Weights) and is_plain):
        return None
    if weights.centred.ndim != 2 or np.prod(np.shape(getattr(bias, "centred", bias))[:-1]) > 1:
        return None
    matrix, scales = (
        a if attributes.get("transB") else a.T for a in (weights.centred, weights.scales)
    )
    rows = source.places.reshape(-1, source.shape[-1])
    # A flattened image keeps its channels last: the weights are put in that order instead.
    is_by_row = np.array_equal(rows, rows[0] + rows.shape[1] * np.arange(len(rows))[:, None])
    stored = source.stored if is_by_row else source.ordered
    matrix = matrix[:, np.argsort(rows[0])] if is_by_row else matrix
    return _weighted(
        call,
        Window.dense(*rows.shape),
        Weights(matrix[:, None, None], scales[:, None, None]),
        bias,
        lambda layer: Coded.plain(call.emit.layer(layer, [stored], "int8", call.shape)),
    )


def _max_pool(call: Call) -> Coded | None:
    window = _window(call, call.attributes["kernel_shape"])
    if not window or window.rows.dilation * window.columns.dilation > 1:
        return None
    source = call.operands[0]
    pooled = _on_image(call, Pool(window, "max", Codes(0, -128, 127, "int8")))
    return replace(pooled, scale=source.scale, zero_point=source.zero_point)


def _average_pool(call: Call) -> Pending | None:
    """As a depthwise convolution, which rounds once even where the scale changes."""
    window, attributes = _window(call, call.attributes["kernel_shape"]), call.attributes
    if not window:
        return None
    if window.is_padded and not attributes.get("count_include_pad"):
        source, pool = call.operands[0], Pool(window, "average", Codes(0, -128, 127, "int8"))
        if window.rows.dilation * window.columns.dilation > 1:
            return None
        pooled = replace(_on_image(call, pool), scale=source.scale, zero_point=source.zero_point)
        return Pending(lambda scale, codes: requantized(call.emit, pooled, scale, codes))
    ones = np.ones((window.channels, window.rows.taps, window.columns.taps, 1), np.int8)
    weights = Weights(ones, np.array([1 / window.taps]))
    return _weighted(call, window, weights, np.zeros(1), lambda layer: _on_image(call, layer))


def _mean(call: Call, axes: Any) -> Pending | None:
    source, emit = call.operands[0], call.emit
    if not isinstance(source, Coded) or axes is None or len(source.shape) < 3:
        return None
    rank, count = len(source.shape), math.prod(source.shape[2:])
    if sorted(axis % rank for axis in np.ravel(axes).tolist()) != list(range(2, rank)):
        return None

    def compute(scale: float, codes: Codes) -> Coded:
        sums = emit.sum(source.with_channels_last(emit), range(1, rank - 1))
        factor = Factor.nearest(source.scale / scale / count)
        formula = formulas.requantize(source.zero_point * count, factor, codes)
        return Coded.plain(
            emit.reshape(emit.elementwise("rescale", formula, [sums], "int8"), call.shape)
        )

    return Pending(compute)


def _as_coded(operand: Any) -> Coded | None:
    if isinstance(operand, Weights) and operand.scales.size == 1:
        zero_point = max(-128 - int(operand.centred.min()), -128)
        codes = operand.centred + zero_point
        if zero_point <= 127 and codes.max() <= 127:
            coded = Coded.plain(constant(np.asarray(codes, np.int8)))
            return replace(coded, scale=operand.scales.item(), zero_point=zero_point)
    return operand if isinstance(operand, Coded) else None


def _binary(call: Call, name: str) -> Pending | None:
    (a, b), emit = map(_as_coded, call.operands), call.emit
    if not a or not b:
        return None

    def compute(scale: float, codes: Codes) -> Coded:
        zeros = a.zero_point, b.zero_point
        if name == "mul":
            formula = formulas.multiply(zeros, Factor.nearest(a.scale * b.scale / scale), codes)
        else:
            formula = formulas.Add(zeros, (a.scale, b.scale, scale), codes, name == "sub")
        if len(call.shape) < 3:
            return Coded.plain(
                emit.elementwise(name, formula, [a.in_order(emit), b.in_order(emit)], "int8")
            )
        if np.array_equal(a.places, b.places):
            flat = [emit.reshape(x.stored, [x.places.size]) for x in (a, b)]
            return a.like(emit, emit.elementwise(name, formula, flat, "int8"))
        rank = len(call.shape)
        full = (x.reshaped(emit, (1,) * (rank - len(x.shape)) + x.shape) for x in (a, b))
        inputs = [x.with_channels_last(emit) for x in full]
        return Coded.channels_last(emit, emit.elementwise(name, formula, inputs, "int8"))

    return Pending(compute)


def _concat(call: Call) -> Pending | None:
    emit, rank = call.emit, len(call.shape)
    if not all(isinstance(operand, Coded) for operand in call.operands):
        return None

    def compute(scale: float, codes: Codes) -> Coded:
        parts = [requantized(emit, operand, scale, codes) for operand in call.operands]
        axis = call.attributes["axis"] % rank
        if rank < 3:
            return Coded.plain(emit(relax.op.concat([x.in_order(emit) for x in parts], axis)))
        moved = [0, *range(2, rank), 1].index(axis)
        joined = relax.op.concat([x.with_channels_last(emit) for x in parts], moved)
        return Coded.channels_last(emit, emit(joined))

    return Pending(compute)


def _softmax(call: Call) -> Pending | None:
    source, emit, rank = call.operands[0], call.emit, len(call.shape)
    axis = call.attributes.get("axis", -1 if call.opset >= 13 else 1)
    if not isinstance(source, Coded) or axis % rank != rank - 1 or not 2**-26 < source.scale < 31:
        return None
    factor = Factor.nearest(source.scale * 2**26)
    layer = Softmax(math.prod(call.shape[:-1]), call.shape[-1], factor, "int16")

    def compute(scale: float, codes: Codes) -> Coded:
        fine = Coded.plain(emit.layer(layer, [source.in_order(emit)], "int16", call.shape))
        return requantized(emit, replace(fine, scale=2**-16, zero_point=-32768), scale, codes)

    return Pending(compute)


OPERATORS: dict[str, Callable[[Call], Coded | Pending | None]] = {
    "Add": lambda call: _binary(call, "add"),
    "AveragePool": _average_pool,
    "Concat": _concat,
    "Conv": _conv,
    "Gemm": _dense,
    "GlobalAveragePool": lambda call: _mean(call, range(2, len(call.shape))),
    "MatMul": _dense,
    "MaxPool": _max_pool,
    "Mul": lambda call: _binary(call, "mul"),
    "ReduceMean": lambda call: _mean(call, [*call.operands, call.attributes.get("axes")][1]),
    "Softmax": _softmax,
    "Sub": lambda call: _binary(call, "sub"),
}
