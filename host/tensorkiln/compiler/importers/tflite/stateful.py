"""Operators that remember: resource variables, the fused LSTM and SVDF."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite
from tvm import relax

from tensorkiln.compiler.importers import formulas
from tensorkiln.compiler.importers.emitter import Emitter, require, shape_of
from tensorkiln.compiler.importers.fixed_point import Factor, factors
from tensorkiln.compiler.importers.formulas import clamp, logistic16, tanh16
from tensorkiln.compiler.importers.graph import Expr, constant
from tensorkiln.compiler.importers.layers import Arithmetic, Codes, Conv, Window
from tensorkiln.compiler.importers.tflite.reader import Operator, Tensor
from tensorkiln.compiler.importers.tflite.scope import (
    Converter,
    Scope,
    activation_limits,
    codes,
    known,
    require_types,
    required_options,
)
from tensorkiln.compiler.importers.tflite.weighted import int8_weights, scale_products
from tensorkiln.tensors import Array

_INT16 = Codes(0, -32768, 32767, "int16")
_GATE_SCALE = 2.0**-12


def _variable_name(op: Operator) -> tuple[bytes, bytes]:
    options = required_options(op, "VarHandleOptions")
    return options.Container() or b"", options.SharedName() or b""


def _var_handle(scope: Scope, op: Operator) -> list[Expr]:
    scope.handles[op.result.index] = _variable_name(op)
    return []


def _call_once(scope: Scope, op: Operator) -> list[Expr]:
    """What it assigns becomes the state's initial value."""
    names = {}
    for step in scope.subgraphs[
        required_options(op, "CallOnceOptions").InitSubgraphIndex()
    ].operators:
        if step.node.operator == "VAR_HANDLE":
            names[step.result.index] = _variable_name(step)
        else:
            require(step.node.operator == "ASSIGN_VARIABLE", "it may only assign constants")
            scope.initial[names[step.inputs[0].index]] = known(step.inputs[1])
    return []


def _read_variable(scope: Scope, op: Operator) -> Expr:
    state = scope.state(scope.handles[op.inputs[0].index], op.result)
    return scope.emit.reshape(scope.emit.read(state), op.result.shape)


def _assign_variable(scope: Scope, op: Operator) -> list[Expr]:
    handle, value = op.inputs
    scope.emit.write(scope.state(scope.handles[handle.index], value), scope[value])
    return []


def _lstm(scope: Scope, op: Operator) -> Expr:
    options, emit = required_options(op, "UnidirectionalSequenceLSTMOptions"), scope.emit
    present = [index for index, tensor in enumerate(op.operands) if tensor]
    is_plain = present == [*range(9), *range(12, 16), 18, 19]
    require(is_plain, "peepholes, projection, coupled gates and layer norm are not supported")
    is_tanh = options.FusedActivationFunction() == tflite.ActivationFunctionType.TANH
    require(is_tanh, "an activation other than tanh is not supported")
    source, *_, hidden, cell = op.inputs
    step = (_integer_step if source.is_quantized else _float_step)(scope, op, options.CellClip())
    time_axis = 0 if options.TimeMajor() else 1
    states = [scope.state(tensor.index, tensor) for tensor in (hidden, cell)]

    def body(inner: Emitter, turn: Expr, carried: list[Expr], given: list[Expr]) -> Any:
        following = step(inner, inner(relax.op.take(given[0], turn, time_axis)), *carried)
        return following, following[:1]

    initial = [emit.read(state) for state in states]
    finals, (outputs,) = emit.loop(source.shape[time_axis], initial, [scope[source]], body)
    for state, value in zip(states, finals, strict=True):
        emit.write(state, value)
    if time_axis and source.shape[0] > 1:
        outputs = emit(relax.op.permute_dims(outputs, [1, 0, 2]))
    return emit.reshape(outputs, op.result.shape)


def _gates(emit: Emitter, stacked: Expr) -> list[Expr]:
    parts = emit(relax.op.split(stacked, 4, axis=1))
    return [emit(parts[index]) for index in range(4)]


def _float_step(scope: Scope, op: Operator, clip: float) -> Any:
    forward, recurrent, bias = (
        np.concatenate([scope.real(tensor).value.numpy() for tensor in op.inputs[at : at + 4]])
        for at in (1, 5, 9)
    )

    def step(emit: Emitter, x: Expr, hidden: Expr, cell: Expr) -> list[Expr]:
        products = (
            relax.op.matmul(v, constant(w.T)) for v, w in ((x, forward), (hidden, recurrent))
        )
        admit, keep, news, show = _gates(emit, emit(sum(products, constant(bias))))
        cell = relax.op.sigmoid(keep) * cell + relax.op.sigmoid(admit) * relax.op.tanh(news)
        cell = emit(relax.op.clip(cell, -clip, clip) if clip > 0 else cell)
        return [emit(relax.op.sigmoid(show) * relax.op.tanh(cell)), cell]

    return step


def _integer_step(scope: Scope, op: Operator, clip: float) -> Any:
    source, *_, hidden, cell = op.inputs
    require_types("int8", source, hidden, op.result)
    require_types("int16", cell)
    power = round(math.log2(cell.scale))
    require(-20 < power < -4, "the cell state's scale is out of range")
    limit = int(min(clip / cell.scale, 32767))
    bias = np.concatenate([known(tensor) for tensor in op.inputs[9:13]])
    forward = _gate_layer(source, op.inputs[1:5], bias, hidden.shape[0])
    recurrent = _gate_layer(hidden, op.inputs[5:9], 0 * bias, hidden.shape[0])

    def product(m: Arithmetic, a: Expr, b: Expr, scale: float, output: Codes = _INT16) -> Expr:
        return formulas.to_code(m.rescale(a * b, Factor.nearest(scale)), output)

    def next_cell(m: Arithmetic, admit: Expr, keep: Expr, news: Expr, old: Expr) -> Expr:
        kept = m.let("kept", product(m, logistic16(m, 3 * keep), old, 2.0**-15))
        added = product(m, logistic16(m, 3 * admit), tanh16(m, 3 * news), 2.0**-30 / cell.scale)
        return (
            clamp(kept + added, -limit, limit)
            if clip > 0
            else formulas.to_code(kept + added, _INT16)
        )

    def next_hidden(m: Arithmetic, show: Expr, new: Expr) -> Expr:
        left, right = max(power + 12, 0), max(-power - 12, 0)
        squashed = tanh16(m, new * (3 << left) + (1 << right >> 1) >> right)
        return product(m, squashed, logistic16(m, 3 * show), 2.0**-30 / hidden.scale, codes(hidden))

    def step(emit: Emitter, x: Expr, h: Expr, c: Expr) -> list[Expr]:
        shape = shape_of(x)[0], len(bias)
        parts = [
            emit.layer(dense, [v], "int16", shape) for dense, v in ((forward, x), (recurrent, h))
        ]
        sums = emit.elementwise(
            "add", lambda _, a, b: formulas.to_code(a + b, _INT16), parts, "int16"
        )
        *gates, show = _gates(emit, sums)
        c = emit.elementwise("lstm_cell", next_cell, [*gates, c], "int16")
        return [emit.elementwise("lstm_output", next_hidden, [show, c], "int8"), c]

    return step


def _gate_layer(source: Tensor, weights: Sequence[Tensor], bias: Array, rows: int) -> Conv:
    """One dense layer for all four gates."""
    matrix = np.concatenate([int8_weights(tensor, rank=2) for tensor in weights])
    require(matrix.shape == (len(bias), source.shape[-1]), "the weights do not match the input")
    reals = [np.broadcast_to(scale_products(source, w) / _GATE_SCALE, w.shape[0]) for w in weights]
    return Conv(
        Window.dense(rows, matrix.shape[1]),
        matrix[:, None, None],
        bias.astype(np.int64),
        *factors(np.concatenate(reals), len(bias)),
        source.zero_point,
        _INT16,
    )


def _svdf(scope: Scope, op: Operator) -> Expr:
    """Features join a sliding memory, which is filtered over time and summed by rank."""
    options, emit, result = required_options(op, "SVDFOptions"), scope.emit, op.result
    source, over_features, over_time, *bias, memory = op.inputs
    (batch, _), (filters, length) = source.shape, over_time.shape
    if source.is_quantized:
        features = _svdf_features(scope, source, over_features, memory)
    else:
        features = emit(
            relax.op.matmul(scope[source], relax.op.permute_dims(scope.real(over_features)))
        )
    history = emit.reshape(scope[memory], (batch, filters, length))
    older = relax.op.strided_slice(history, [2], [1], [length])
    newest = emit.reshape(features, (batch, filters, 1))
    history = emit(relax.op.concat([older, newest], 2)) if length > 1 else newest
    emit.write(scope.state(memory.index, memory), history)

    if source.is_quantized:
        zero = constant(np.array(memory.zero_point, np.int32))
        terms = (relax.op.astype(history, "int32") - zero) * constant(
            known(over_time).astype(np.int32)
        )
    else:
        terms = history * scope.real(over_time)
    by_unit = emit.reshape(emit(terms), (batch, filters // options.Rank(), options.Rank() * length))
    sums = emit(sum((scope[tensor] for tensor in bias), relax.op.sum(by_unit, 2)))
    if not source.is_quantized:
        return emit(relax.op.clip(sums, *activation_limits(options)))
    # The reference ignores the activation here.
    real = memory.scale * over_time.scale / result.scale
    formula = formulas.requantize(0, Factor.nearest(real), codes(result))
    return emit.elementwise("rescale", formula, [sums], result.dtype)


def _svdf_features(scope: Scope, source: Tensor, weights: Tensor, memory: Tensor) -> Expr:
    require_types("int8", source)
    require_types("int8 int16", memory)
    matrix, limits = int8_weights(weights, rank=2), np.iinfo(memory.dtype)
    require(matrix.shape[1] == source.shape[1], "the weights do not match the input")
    real = source.scale * weights.scale / memory.scale
    layer = Conv(
        Window.dense(*source.shape),
        matrix[:, None, None],
        np.zeros(len(matrix), np.int64),
        *factors(np.array(real), len(matrix)),
        source.zero_point,
        Codes(0, limits.min, limits.max, memory.dtype),
    )
    emit = scope.emit
    features = emit.layer(layer, [scope[source]], memory.dtype, (source.shape[0], len(matrix)))
    # It adds the zero point after it has clamped, and lets the sum wrap.
    return emit(features + constant(np.array(memory.zero_point, memory.dtype)))


CONVERTERS: dict[str, Converter] = {
    "ASSIGN_VARIABLE": _assign_variable,
    "CALL_ONCE": _call_once,
    "READ_VARIABLE": _read_variable,
    "SVDF": _svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "VAR_HANDLE": _var_handle,
}
