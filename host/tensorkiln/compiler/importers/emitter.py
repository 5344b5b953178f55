"""Builds a Graph, one operator after another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax

from tensorkiln.compiler.importers.graph import Expr, Graph, Loop, Node, static_shape, static_type
from tensorkiln.compiler.importers.layers import Elementwise, Formula, Layer, PixelSum
from tensorkiln.errors import KilnError, UnsupportedError, summary
from tensorkiln.model_file import MAX_NESTING
from tensorkiln.tensors import Array, Shape

# Takes an emitter, the turn's number, the carried values and the invariant ones.
LoopBody = Callable[["Emitter", Expr, list[Expr], list[Expr]], tuple[list[Expr], list[Expr]]]


class Emitter:
    def __init__(self, outer: "Emitter | None" = None) -> None:
        self.graph, self.builder = Graph(), relax.BlockBuilder()
        self.outermost: Emitter = outer.outermost if outer else self
        self._depth: int = outer._depth + 1 if outer else 0
        self._node: Node | None = outer._node if outer else None
        self._marks: dict[Expr, Node] = {}
        self._parameters: list[Expr] = []
        self._states: dict[Expr, Expr] = {}  # each state's latest value

    def __call__(self, value: Expr) -> Expr:
        return self.builder.emit(value)

    def build(self, body: Callable[[], Sequence[Expr]]) -> Graph:
        """Make `main` from what `body` emits. It returns the outputs."""
        builder, node = self.builder, self._node
        with builder.function("main"):
            try:
                with builder.dataflow():
                    outputs = body()
                    result = builder.emit_output(relax.Tuple([*outputs, *self._states.values()]))
            except Exception:
                builder._end_block()  # or TVM complains on stderr when it drops the builder
                raise
            builder.emit_func_output(result, [*self._parameters, *self._states])
        self.graph.module = builder.get()
        for binding in self.graph.bindings():
            if node := self._marks.get(binding.var, node):
                self.graph.producers[binding.var] = node
        return self.graph

    def begin_node(self, node: Node) -> None:
        """Attribute what follows to `node`. The mark is dead code, dropped later."""
        self._node = self._marks[self(relax.Tuple([]))] = node

    def input(self, dtype: str, shape: Shape) -> Expr:
        self._parameters.append(relax.Var("input", relax.TensorType(shape, dtype)))
        return self._parameters[-1]

    def state(self, initial: Array) -> Expr:
        """A value that is kept from one run to the next, as the run finds it."""
        if self._depth:
            raise UnsupportedError("state inside a loop is not supported")
        variable = relax.Var("state", relax.TensorType(initial.shape, initial.dtype.name))
        self.graph.states.append(initial)
        self._states[variable] = variable
        return variable

    def read(self, state: Expr) -> Expr:
        return self._states[state]

    def write(self, state: Expr, value: Expr) -> None:
        require(dtype_of(value) == dtype_of(state), "a state is given a value of another type")
        self._states[state] = self.reshape(value, shape_of(state))

    def reshape(self, value: Expr, shape: Sequence[int]) -> Expr:
        require(np.prod(shape_of(value)) == np.prod(shape), "the sizes do not match")
        return value if shape_of(value) == tuple(shape) else self(relax.op.reshape(value, shape))

    def te(self, compute: Callable[..., Any], *inputs: Expr) -> Expr:
        return self.builder.emit_te(compute, *inputs, primfunc_name_hint="computed")

    def layer(self, layer: Layer, inputs: Sequence[Expr], dtype: str, shape: Shape) -> Expr:
        return self(self.graph.call_layer(layer, inputs, relax.TensorType(shape, dtype)))

    def elementwise(self, name: str, formula: Formula, inputs: Sequence[Expr], dtype: str) -> Expr:
        operands = tuple(static_type(value.ty) for value in inputs)
        shape = np.broadcast_shapes(*(shape for _, shape in operands))
        return self.layer(Elementwise(name, formula, operands, dtype), inputs, dtype, shape)

    def sum(self, value: Expr, axes: Sequence[int]) -> Expr:
        """Of integers, as int32, over axes in ascending order."""
        dtype, shape = static_type(value.ty)
        inner = shape[axes[-1] + 1 :] if axes else shape
        pixels, channels = math.prod(shape[axis] for axis in axes), math.prod(inner)
        if 0 < pixels * channels == math.prod(shape):
            kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
            return self.layer(PixelSum(pixels, channels, dtype), [value], "int32", kept)
        return self(relax.op.sum(relax.op.astype(value, "int32"), list(axes)))

    def loop(
        self, turns: int, carried: Sequence[Expr], invariant: Sequence[Expr], body: LoopBody
    ) -> tuple[list[Expr], list[Expr]]:
        """Returns the last carried values, and the stacked slices. See Loop."""
        require(self._depth < MAX_NESTING, f"loops are nested more than {MAX_NESTING} deep")
        inner, results = Emitter(self), list[Expr]()

        def one_turn() -> list[Expr]:
            turn = inner.input("int32", ())
            values = [inner.input(*static_type(value.ty)) for value in (*carried, *invariant)]
            following, slices = body(inner, turn, values[: len(carried)], values[len(carried) :])
            for old, new in zip(carried, following, strict=True):
                require(static_type(old.ty) == static_type(new.ty), "a loop changes a shape")
            results.extend(value.ty for value in carried)
            results.extend(relax.TensorType((turns, *shape_of(s)), dtype_of(s)) for s in slices)
            return [*following, *slices]

        layer = Loop(inner.build(one_turn), turns, len(carried))
        call = self(self.graph.call_layer(layer, [*carried, *invariant], results))
        is_tuple = isinstance(call.ty, relax.TupleType)
        values = [self(call[index]) for index in range(len(results))] if is_tuple else [call]
        return values[: len(carried)], values[len(carried) :]


def shape_of(value: Expr) -> Shape:
    return static_shape(value.ty)


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def reason_for(error: Exception) -> str:
    """TVM and the file formats' libraries assert, and raise whatever comes to hand."""
    return (
        str(error) if isinstance(error, KilnError) else f"it cannot be imported: {summary(error)}"
    )
