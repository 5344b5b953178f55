"""Chooses the order in which each tensor's axes are stored. Images get their channels last.

A transposition is only noted. It is carried through the operators that can work in any order, where
it may cancel against another, and is computed where an operator needs its input otherwise.
"""

from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.compiler.ir import operators
from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Graph, Node, Origins, Tensor
from tensorkiln.compiler.ir.operators import Order
from tensorkiln.tensors import Array, Shape

_CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class _Placed:
    """A tensor, as the transposition of the one that is stored."""

    stored: Tensor
    order: tuple[int, ...]
    origins: Origins = ()  # of the file's own transposition, if it is one

    @property
    def is_plain(self) -> bool:
        long_axes = [axis for axis in self.order if self.stored.shape[axis] > 1]
        return long_axes == sorted(long_axes)

    def places(self) -> Array:
        """Where each element is stored."""
        counting = np.arange(self.stored.count, dtype=np.int32)
        return counting.reshape(self.stored.shape).transpose(self.order)


def choose_layouts(graph: Graph) -> Graph:
    return _Layouts(graph).run()


def _inverse(order: Order) -> tuple[int, ...]:
    return tuple(np.argsort(order).tolist())


class _Layouts:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._builder = graph, Builder()
        self._placed: dict[Tensor, _Placed] = {}
        self._views: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}
        self._flattened: dict[Tensor, _Placed] = {}  # what a reshape across stored axes began as

    def run(self) -> Graph:
        for node in self._graph.nodes:
            self._builder.origins = node.origins
            if placed := self._in_any_order(node):
                self._placed[node.result] = placed
            else:
                self._builder.nodes.append(replace(node, inputs=self._inputs(node)))
        producers, outputs = self._graph.producers(), []
        for tensor in self._graph.outputs:
            self._builder.origins = producers[tensor].origins if tensor in producers else ()
            outputs.append(self._view(tensor))
        return self._builder.graph(self._graph.inputs, outputs)

    def _where(self, tensor: Tensor) -> _Placed:
        return self._placed.get(tensor) or _Placed(tensor, tuple(range(len(tensor.shape))))

    def _view(self, tensor: Tensor, order: Order | None = None) -> Tensor:
        """The tensor with its axes in that order in memory. This may add a transposition."""
        builder, placed, origins = self._builder, self._where(tensor), self._builder.origins
        key = placed.stored, tuple(placed.order[i] for i in order) if order else placed.order
        if key not in self._views:
            builder.origins = placed.origins or tuple(
                replace(each, operator=f"Transpose for {each.operator}") for each in origins[:1]
            )
            self._views[key], builder.origins = builder.transpose(*key), origins
        return self._views[key]

    def _inputs(self, node: Node) -> tuple[Tensor, ...]:
        """A dense layer reads a flattened image as it is stored, by reordering its weights."""
        inputs = list(map(self._view, node.inputs))
        if isinstance(node.operation, operators.Dense) and inputs[1].data is not None:
            placed = self._flattened.get(node.source) or self._where(node.source)
            rows = placed.places().reshape(-1, inputs[1].shape[1]) if not placed.is_plain else None
            if rows is not None and np.array_equal(rows - rows[0], _row_starts(rows.shape)):
                inputs[0] = self._builder.reshape(placed.stored, node.source.shape)
                inputs[1] = self._builder.take(inputs[1], np.argsort(rows[0]), axis=1)
        return tuple(inputs)

    def _in_any_order(self, node: Node) -> _Placed | None:
        """Adds the node in the order that suits it, or returns None if it needs the plain one."""
        operator, builder = node.operation, self._builder
        if not (isinstance(operator, operators.Operator) and node.inputs and node.outputs):
            return None
        if not node.result.count:
            return None
        source = self._where(node.source)
        if isinstance(operator, operators.Transpose):
            return _Placed(
                source.stored, tuple(source.order[i] for i in operator.order), node.origins
            )
        if isinstance(operator, operators.Reshape):
            return self._reshaped(node, source)
        order: Order
        moved: operators.Operator | None
        if isinstance(operator, operators.OnImages) and operator.channels_first:
            order, moved = _CHANNELS_LAST, replace(operator, channels_first=False)
            inputs = [self._view(node.source, order), *map(self._view, node.inputs[1:])]
        elif (order := self._best_order(node)) and (moved := operator.transposed(order)):
            inputs = [self._view(self._with_rank(each, len(order)), order) for each in node.inputs]
        else:
            return None
        result = node.result.like([node.result.shape[axis] for axis in order])
        return _Placed(builder.add(moved, inputs, result), _inverse(order))

    def _best_order(self, node: Node) -> tuple[int, ...]:
        """The order in which its largest input is stored, or () if that is the plain one."""
        operator, rank = node.operation, len(node.result.shape)
        if isinstance(operator, operators.Normalize) and node.result.quantization:
            stored = _inverse(self._where(node.source).order)  # its kernels work along rows
            return tuple(sorted(stored, key=operator.axis.__eq__))
        if isinstance(operator, operators.Convert) and node.result in self._graph.outputs:
            return ()  # codes are cheaper to move than the floats that they become
        placed = [self._where(each) for each in node.inputs if len(each.shape) == rank]
        best = max(placed, key=lambda each: (each.stored.count, not each.is_plain), default=None)
        is_transposed = best and best.order != tuple(range(rank))
        return _inverse(best.order) if best and is_transposed else ()

    def _with_rank(self, tensor: Tensor, rank: int) -> Tensor:
        shape = (1,) * (rank - len(tensor.shape)) + tensor.shape
        return tensor if shape == tensor.shape else self._builder.reshape(self._view(tensor), shape)

    def _reshaped(self, node: Node, source: _Placed) -> _Placed | None:
        """Splitting axes, or merging those that are stored side by side, moves nothing."""
        stored = np.empty(source.stored.shape, bool)
        view = stored.transpose(source.order).reshape(node.result.shape)
        if not np.may_share_memory(view, stored) or node.source in self._flattened:
            self._flattened[node.result] = self._flattened.get(node.source, source)
        if source.is_plain or not np.may_share_memory(view, stored):
            return None
        order = sorted(range(view.ndim), key=lambda axis: -view.strides[axis])
        shape = [view.shape[axis] for axis in order]
        return _Placed(self._builder.reshape(source.stored, shape), _inverse(order), source.origins)


def _row_starts(shape: Shape) -> Array:
    return np.broadcast_to(np.arange(shape[0])[:, None] * shape[1], shape)
