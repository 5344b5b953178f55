"""Walks the fused graph, giving each tensor a buffer and each call a step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tensorkiln.compiler.importers.graph import Expr, Graph, Loop, Node, callee, static_type
from tensorkiln.compiler.importers.layers import Concat, FloatConv, Layer, View
from tensorkiln.compiler.kernels.catalog import Catalog
from tensorkiln.compiler.kernels.compact import WeightStorage
from tensorkiln.compiler.kernels.general import general_kernel
from tensorkiln.compiler.kernels.moves import Copy, counter_kernel, stack_kernel
from tensorkiln.compiler.kernels.program import (
    Buffer,
    Candidate,
    Operand,
    Parameter,
    Part,
    Program,
    Repeat,
    Step,
    Unit,
)
from tensorkiln.errors import UnsupportedError

Nodes = tuple[Node, ...]


class Lowering:
    def __init__(self, catalog: Catalog, storage: WeightStorage) -> None:
        self._catalog, self._storage = catalog, storage
        self._steps: list[Unit] = []
        self._problems: list[tuple[str, str]] = []

    def program(self, graph: Graph) -> Program:
        try:
            given = [_buffer(variable.ty) for variable in graph.module["main"].params]
        except UnsupportedError as error:
            raise UnsupportedError(f"the model's inputs: {error}") from None
        results, states = self._inline(graph, given), given[len(graph.inputs) :]
        if self._problems:
            raise UnsupportedError.listing(self._problems)
        # Callers read outputs from the arena, and a state's old value is about to be replaced.
        outputs = [
            result if isinstance(result, Buffer) and result not in states else self._copy(result)
            for result in results[: len(graph.outputs)]
        ]
        for spec, buffer in zip(graph.outputs, outputs, strict=True):
            if spec.nbytes != buffer.nbytes:
                raise UnsupportedError(f"output {spec} changes its size when TVM lowers it")
        self._assign(states, results[len(graph.outputs) :], ())
        return Program(
            self._steps,
            list(zip(graph.inputs, given, strict=False)),
            list(zip(graph.outputs, outputs, strict=True)),
            self._catalog.family.requirement,
            list(zip(graph.states, states, strict=True)),
        )

    def _inline(self, graph: Graph, arguments: Sequence[Operand]) -> list[Operand]:
        main = graph.module["main"]
        values: dict[Expr, Any] = dict(zip(main.params, arguments, strict=True))
        for binding in graph.bindings():
            if symbol := callee(binding.value):
                inputs = _resolve(binding.value.args[1], values)
                values[binding.var] = self._call(graph, symbol, inputs, binding.var.ty)
            else:
                values[binding.var] = _resolve(binding.value, values)
        return list(_resolve(main.body.body, values))

    def _call(self, graph: Graph, symbol: str, inputs: tuple[Operand, ...], result: Any) -> Any:
        layer, nodes = graph.layers.get(symbol), tuple(graph.origins[symbol])
        if isinstance(layer, View):
            return inputs[0]
        is_tuple = isinstance(result, relax.TupleType)
        types = result.fields if is_tuple else [result]
        outputs = tuple(Buffer(0) for _ in types)
        try:
            outputs = tuple(map(_buffer, types))
            if isinstance(layer, FloatConv):
                layer = self._storage.compact_layer(layer)
            if isinstance(layer, Loop):
                self._loop(layer, inputs, outputs, nodes)
            elif isinstance(layer, Concat):
                self._concat(layer, inputs, outputs[0], nodes)
            elif layer and outputs[0].nbytes:
                self._layer(layer, nodes, inputs, outputs[0])
            elif any(buffer.nbytes for buffer in outputs):
                self._general(graph.module[symbol], inputs, outputs, nodes)
        except UnsupportedError as error:
            self._problems += [(str(node), str(error)) for node in nodes]
        return outputs if is_tuple else outputs[0]

    def _layer(
        self, layer: Layer, nodes: Nodes, inputs: Sequence[Operand], output: Buffer | Part
    ) -> None:
        candidate = self._catalog.candidates(layer)[0]
        assert candidate.kernel  # built now, so that what it refuses is listed with the rest
        self._steps.append(Step(candidate, nodes, tuple(inputs), (output,), layer=layer))

    def _concat(
        self, layer: Concat, inputs: Sequence[Operand], output: Buffer, nodes: Nodes
    ) -> None:
        itemsize, pitch, start = np.dtype(layer.dtype).itemsize, sum(layer.lengths), 0
        for source, length in zip(inputs, layer.lengths, strict=True):
            if source.nbytes:
                span = (layer.runs - 1) * pitch + length
                part = Part(output, start * itemsize, span * itemsize)
                self._layer(
                    Copy(layer.dtype, length, layer.runs, pitch, start), nodes, [source], part
                )
            start += length

    def _general(
        self, function: Any, inputs: Sequence[Operand], outputs: tuple[Buffer, ...], nodes: Nodes
    ) -> None:
        forms = {
            index: form
            for index, operand in enumerate(inputs)
            if isinstance(operand, Parameter) and (form := self._storage.compact(operand.data))
        }
        stored = [
            Parameter("weights", forms[i].data) if i in forms else x for i, x in enumerate(inputs)
        ]
        kernel = general_kernel("_".join(n.operator.lower() for n in nodes[:3]), function, forms)
        self._steps.append(Step(Candidate.built(kernel), nodes, tuple(stored), outputs))

    def _loop(
        self, loop: Loop, inputs: Sequence[Operand], outputs: Sequence[Buffer], nodes: Nodes
    ) -> None:
        carried, stacks, turn = outputs[: loop.carried], outputs[loop.carried :], Buffer(4)
        self._assign(carried, inputs[: loop.carried], nodes)
        # The stacks are there from the start, since each turn writes only its own slice.
        first, following = (Candidate.built(counter_kernel(is_start)) for is_start in (True, False))
        self._steps.append(Step(first, nodes, (), (turn,), tuple(stacks)))
        outer, self._steps = self._steps, []
        results = self._inline(loop.body, [turn, *carried, *inputs[loop.carried :]])
        for stack, part in zip(stacks, results[loop.carried :], strict=True):
            kernel = stack_kernel(*_elements(part), loop.turns)
            self._steps.append(Step(Candidate.built(kernel), nodes, (part, turn), (stack,)))
        self._assign(carried, results[: loop.carried], nodes)
        self._steps.append(Step(following, nodes, (), (turn,)))
        self._steps = [*outer, Repeat(self._steps, loop.turns)]

    def _assign(self, targets: Sequence[Buffer], values: Sequence[Operand], nodes: Nodes) -> None:
        """All at once: a value that is itself another target is saved first."""
        pairs = [(t, value) for t, value in zip(targets, values, strict=True) if t is not value]
        saved = [
            self._copy(value, nodes=nodes) if value in targets else value for _, value in pairs
        ]
        for (target, _), value in zip(pairs, saved, strict=True):
            self._copy(value, target, nodes)

    def _copy(self, source: Operand, target: Buffer | None = None, nodes: Nodes = ()) -> Buffer:
        target = target or Buffer(source.nbytes, alignment=8)
        if target.nbytes:
            self._layer(Copy(*_elements(source)), nodes, [source], target)
        return target


def _resolve(value: Expr, values: dict[Expr, Any]) -> Any:
    """An operand, or a tuple of them."""
    match value:
        case relax.Tuple():
            return tuple(_resolve(field, values) for field in value.fields)
        case relax.TupleGetItem():
            return _resolve(value.tuple_value, values)[value.index]
        case tvm.ir.GenericConst():
            return Parameter("constant", value.value.numpy())
    return values.get(value)


def _buffer(tensor_type: Any) -> Buffer:
    dtype, shape = static_type(tensor_type)
    itemsize = np.dtype(dtype).itemsize
    return Buffer(math.prod(shape) * itemsize, max(itemsize, 4))


def _elements(operand: Operand) -> tuple[str, int]:
    if isinstance(operand, Parameter):
        return operand.data.dtype.name, operand.data.size
    return "uint8", operand.nbytes
