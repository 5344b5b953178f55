"""Walks a TFLite subgraph, and finds each operator its converter."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from tvm import relax

from tensorkiln.compiler.importers.emitter import Emitter, reason_for, require
from tensorkiln.compiler.importers.graph import Expr, Graph, constant, static_type
from tensorkiln.compiler.importers.tflite import (
    elementwise,
    movement,
    normalizing,
    open_shapes,
    resampling,
    stateful,
    tensor_lists,
    unquantized,
    weighted,
)
from tensorkiln.compiler.importers.tflite.general import convert_with_tvm
from tensorkiln.compiler.importers.tflite.reader import Operator, Tensor, read_subgraphs
from tensorkiln.compiler.importers.tflite.scope import Converter, Scope, known, required_options
from tensorkiln.compiler.importers.tflite.trip_count import trip_count
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.model_file import ModelFile
from tensorkiln.tensors import Shape


def import_tflite(file: ModelFile, shapes: Mapping[str, Shape]) -> Graph:
    emit, subgraphs = Emitter(), read_subgraphs(file)
    inputs, outputs = subgraphs[0].inputs, subgraphs[0].outputs
    fixed = {tensor.name: tensor.shape for tensor in inputs}
    if any(fixed.get(name) != shape for name, shape in shapes.items()):
        listed = ", ".join(str(tensor.spec) for tensor in inputs)
        raise InputError(f"--shape cannot change a TFLite model's inputs, which are {listed}")
    if len(set(inputs)) != len(inputs) or not outputs:
        raise ModelError(f"{file.path} lists an input twice, or has no outputs")
    for tensor in inputs + outputs:
        require(
            not tensor.obstacle and tensor.dtype != "resource",
            f"{tensor.name!r}: {tensor.obstacle}",
        )
    scope = Scope(emit, subgraphs, 0)
    graph = emit.build(lambda: _convert_all(scope, [emit.input(t.dtype, t.shape) for t in inputs]))
    graph.inputs, graph.outputs = ([tensor.spec for tensor in ends] for ends in (inputs, outputs))
    return graph


def _convert_all(scope: Scope, inputs: list[Expr], is_loop: bool = False) -> list[Expr]:
    subgraph, problems = scope.subgraph, list[tuple[str, str]]()
    for tensor, value in zip(subgraph.inputs, inputs, strict=True):
        scope.values[tensor.index] = value
        open_shapes.settle(tensor, static_type(value.ty)[1])
    for op in tensor_lists.with_row_updates(subgraph) if is_loop else subgraph.operators:
        scope.emit.begin_node(op.node)
        try:
            if not op.is_custom and open_shapes.fold(scope, op):
                continue
            convert = _converter(op)
            open_shapes.settle_results(op)
            results = convert(scope, op)
            results = results if isinstance(results, list) else [results]
            for tensor, value in zip(op.outputs, results, strict=bool(results)):
                scope.values[tensor.index] = _as_declared(scope, tensor, value)
        except Exception as error:
            problems += getattr(error, "problems", None) or [(str(op.node), reason_for(error))]
            # Stand-ins let the walk go on, so that the user hears of every problem at once.
            for tensor in op.outputs:
                if not tensor.obstacle and tensor.dtype != "resource":
                    with contextlib.suppress(UnsupportedError):
                        open_shapes.settle(tensor, op.inputs[0].shape if op.inputs else ())
                    scope.values[tensor.index] = scope.emit.input(tensor.dtype, tensor.shape)
    if problems:
        raise UnsupportedError.listing(problems)
    return [scope[tensor] for tensor in subgraph.outputs]


def _converter(op: Operator) -> Converter:
    kind, tensors = op.node.operator, op.inputs + op.outputs
    require(not op.is_custom, "custom operators are not supported; export with builtin ones only")
    for tensor in tensors:
        require(not tensor.obstacle, str(tensor.obstacle))
    if converter := ANY_TYPE.get(kind) or tensor_lists.CONVERTERS.get(kind):
        return converter
    if kind == "DEQUANTIZE" and op.inputs[0].data is not None:
        return _widen_weights
    if kind in movement.ON_RAW_CODES or not any(t.is_quantized and t.data is None for t in tensors):
        return UNQUANTIZED.get(kind, convert_with_tvm)
    require(kind in INTEGER, "it is not supported on quantized tensors; leave it in float")
    require(all(0 not in tensor.shape for tensor in tensors), "empty tensors are not supported")
    return INTEGER[kind]


def _as_declared(scope: Scope, tensor: Tensor, value: Expr) -> Expr:
    dtype, shape = static_type(value.ty)
    open_shapes.settle(tensor, shape)
    require(shape == tensor.shape, f"it gives the shape {shape}, not the file's {tensor.shape}")
    if dtype == tensor.dtype:
        return value
    return scope.emit(relax.op.astype(value, tensor.dtype))  # as for indices in int32


def _widen_weights(scope: Scope, op: Operator) -> Expr:
    source = op.inputs[0]
    if source.dtype != "float16":
        return scope.real(source)
    scope.emit.outermost.graph.has_float16_weights = True
    return constant(known(source).astype(np.float32))


def _while(scope: Scope, op: Operator) -> list[Expr]:
    options = required_options(op, "WhileOptions")
    condition, index = scope.subgraphs[options.CondSubgraphIndex()], options.BodySubgraphIndex()
    body, values = scope.subgraphs[index], [scope[tensor] for tensor in op.inputs]
    turns = trip_count(condition, body, [tensor.data for tensor in op.inputs])
    changing = [i for i, tensor in enumerate(body.inputs) if body.outputs[i] is not tensor]
    fixed = [i for i in range(len(values)) if i not in changing]

    def one_turn(inner: Emitter, _: Expr, carried: list[Expr], invariant: list[Expr]) -> Any:
        given = dict(zip(changing + fixed, carried + invariant, strict=True))
        results = _convert_all(
            Scope(inner, scope.subgraphs, index), [given[i] for i in sorted(given)], is_loop=True
        )
        return [results[i] for i in changing], []

    if turns:
        groups = ([values[i] for i in group] for group in (changing, fixed))
        finals, _ = scope.emit.loop(turns, next(groups), next(groups), one_turn)
        for i, value in zip(changing, finals, strict=True):
            values[i] = value
    return values


ANY_TYPE = movement.CONVERTERS | resampling.CONVERTERS | stateful.CONVERTERS | {"WHILE": _while}
UNQUANTIZED = unquantized.CONVERTERS | resampling.FLOAT_CONVERTERS
INTEGER = weighted.CONVERTERS | elementwise.CONVERTERS | normalizing.CONVERTERS
INTEGER["RESIZE_BILINEAR"] = resampling.resize_bilinear_codes
