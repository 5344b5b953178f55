"""Operators with state: resource variables, the fused LSTM and SVDF."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as tflite

from tensorkiln.compiler.importers.tflite.reader import FileOperator
from tensorkiln.compiler.importers.tflite.scope import (
    Converter,
    Scope,
    activation_limits,
    known,
    required_options,
)
from tensorkiln.compiler.importers.tflite.signatures import check_signature
from tensorkiln.compiler.ir import operators
from tensorkiln.compiler.ir.graph import Expr, Tensor, moved, require
from tensorkiln.compiler.ir.recurrence import over_time, with_newest
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit


def _variable_name(op: FileOperator) -> tuple[bytes, bytes]:
    options = required_options(op, "VarHandleOptions")
    return options.Container() or b"", options.SharedName() or b""


def _variable(handles: dict[int, tuple[bytes, bytes]], op: FileOperator) -> tuple[bytes, bytes]:
    require(op.inputs[0].index in handles, "its first input is no variable's handle")
    return handles[op.inputs[0].index]


def _var_handle(scope: Scope, op: FileOperator) -> list[Tensor]:
    scope.handles[op.result.index] = _variable_name(op)
    return []


def _call_once(scope: Scope, op: FileOperator) -> list[Tensor]:
    """What it assigns becomes the state's initial value."""
    index, names = required_options(op, "CallOnceOptions").InitSubgraphIndex(), {}
    for step in scope.subgraph_at(index).operators:
        check_signature(step)
        if step.kind == "VAR_HANDLE":
            names[step.result.index] = _variable_name(step)
        else:
            require(step.kind == "ASSIGN_VARIABLE", "it may only assign constants")
            scope.initial[_variable(names, step)] = known(step.inputs[1])
    return []


def _read_variable(scope: Scope, op: FileOperator) -> Tensor:
    state = scope.read(_variable(scope.handles, op), op.result.declared())
    return scope.builder.reshape(state, op.result.shape)


def _assign_variable(scope: Scope, op: FileOperator) -> list[Tensor]:
    value = op.inputs[1]
    scope.write(_variable(scope.handles, op), value, scope[value])
    return []


def _lstm(scope: Scope, op: FileOperator) -> Tensor:
    options, builder = required_options(op, "UnidirectionalSequenceLSTMOptions"), scope.builder
    present = [index for index, tensor in enumerate(op.operands) if tensor]
    is_plain = present == [*range(9), *range(12, 16), 18, 19]
    require(is_plain, "peepholes, projection, coupled gates and layer norm are not supported")
    is_tanh = options.FusedActivationFunction() == tflite.ActivationFunctionType.TANH
    require(is_tanh, "an activation other than tanh is not supported")
    source, *weights, hidden, cell = scope.operands(op)
    units, depth = hidden.shape[1], source.shape[2]
    shapes = [(units, depth)] * 4 + [(units, units)] * 4 + [(units,)] * 4
    require([each.shape for each in weights] == shapes, "the weights do not match the input")
    time_axis, clip = int(not options.TimeMajor()), max(options.CellClip(), 0)
    if op.is_quantized:
        results = [hidden.like((*source.shape[:2], hidden.shape[1])), hidden.like(), cell.like()]
        lstm = operators.Lstm(time_axis, clip, arithmetic="tflite")
        builder.add(lstm, [source, hidden, cell, *weights], *results)
    else:
        results = over_time(
            builder, source, time_axis, [hidden, cell], *_float_steps(weights, clip)
        )
    for state, value in zip(op.inputs[-2:], results[1:], strict=True):
        scope.write(state.index, state, value)
    return results[0]


def _float_steps(weights: list[Tensor], clip: float) -> tuple[Any, Any]:
    forward, recurrent, bias = (
        moved(lambda *gates: np.concatenate(gates).T, *weights[at : at + 4]) for at in (0, 4, 8)
    )

    def step(x: Expr, hidden: Expr, cell: Expr, r: Expr) -> list[Expr]:
        gates = ops.bound(ops.split(x + ops.matmul(hidden, r), 4, axis=1))
        input_gate, forget_gate, candidate, output_gate = (gates[index] for index in range(4))
        cell = ops.sigmoid(forget_gate) * cell + ops.sigmoid(input_gate) * ops.tanh(candidate)
        cell = ops.bound(ops.clip(cell, -clip, clip) if clip else cell)
        return [ops.sigmoid(output_gate) * ops.tanh(cell), cell]

    return (
        lambda builder, x: emit(builder, lambda x, w, b: ops.matmul(x, w) + b, x, forward, bias),
        lambda builder, *values: emit(builder, step, *values, recurrent),
    )


def _svdf(scope: Scope, op: FileOperator) -> Tensor:
    """Features join a sliding memory, which is filtered over time and summed by rank."""
    options, builder = required_options(op, "SVDFOptions"), scope.builder
    source, over_features, over_steps, *bias, memory = scope.operands(op)
    (batch, _), (filters, length), rank = source.shape, over_steps.shape, options.Rank()
    require(rank > 0 and length and filters % rank == 0, "its rank does not match its weights")
    memory = builder.reshape(memory, (batch, filters, length))
    if op.is_quantized:  # the reference ignores the activation here
        result, history = op.result.declared().like((batch, filters // rank)), memory.like()
        inputs = [source, memory, over_features, over_steps, *bias]
        builder.add(operators.Svdf(rank, arithmetic="tflite"), inputs, result, history)
    else:

        def filtered(history: Expr, weights: Expr, *bias: Expr) -> Expr:
            terms = ops.reshape(history * weights, (batch, filters // rank, rank * length))
            return ops.clip(sum(bias, ops.sum(terms, 2)), *activation_limits(options))

        features = scope.compute(op, operators.Dense(), [source, over_features], (batch, filters))
        history = with_newest(builder, memory, features)
        result = emit(builder, filtered, history, over_steps, *bias)
    scope.write(op.inputs[-1].index, op.inputs[-1], history)
    return result


CONVERTERS: dict[str, Converter] = {
    "ASSIGN_VARIABLE": _assign_variable,
    "CALL_ONCE": _call_once,
    "READ_VARIABLE": _read_variable,
    "SVDF": _svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "VAR_HANDLE": _var_handle,
}
