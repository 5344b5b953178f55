"""A formula over operands that broadcast."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.compiler.importers.fixed_point import Factor
from tensorkiln.compiler.importers.graph import Expr
from tensorkiln.compiler.importers.layers import Elementwise
from tensorkiln.compiler.kernels.builder import KernelBuilder, wide
from tensorkiln.compiler.kernels.portable.arithmetic import (
    HEADROOM,
    RECIPROCAL,
    RESCALE,
    RESCALE_WIDE,
)
from tensorkiln.compiler.kernels.program import Kernel
from tensorkiln.tensors import Array, Shape


class _Arithmetic:
    def __init__(self, k: KernelBuilder) -> None:
        self._k, self.let = k, k.let
        self._tables: dict[bytes, Expr] = {}

    def rescale(self, value: Expr, factor: Factor) -> Expr:
        is_wide = not isinstance(value, int) and value.ty.dtype.itemsize > 4
        return self._k.value_of(RESCALE_WIDE if is_wide else RESCALE, value, 0, *factor)

    def headroom(self, positive: Expr) -> Expr:
        return self._k.value_of(HEADROOM, positive)

    def reciprocal(self, half: Expr) -> Expr:
        return self._k.value_of(RECIPROCAL, half)

    def lookup(self, table: Array, index: Expr) -> Expr:
        if table.tobytes() not in self._tables:
            self._tables[table.tobytes()] = self._k.constant("table", table)
        return wide(self._tables[table.tobytes()][index])


def elementwise(layer: Elementwise) -> Kernel:
    k, shapes = KernelBuilder(), [shape for _, shape in layer.operands]
    inputs = [k.tensor("input", dtype, math.prod(shape)) for dtype, shape in layer.operands]
    shapes.append(np.broadcast_shapes(*shapes))
    result = k.tensor("output", layer.dtype, math.prod(shapes[-1]))
    with _broadcast_loops(k, shapes) as (*indices, place):
        values = [buffer[index] for buffer, index in zip(inputs, indices, strict=True)]
        widened = [wide(value) if value.ty.dtype.itemsize < 4 else value for value in values]
        k.store(result, place, layer.formula(_Arithmetic(k), *widened))
    return k.finish(layer.name, "portable")


@contextlib.contextmanager
def _broadcast_loops(k: KernelBuilder, shapes: Sequence[Shape]) -> Iterator[list[Expr]]:
    """Loops over the last shape, and yields a flat index into each of them."""
    full = shapes[-1]
    aligned = [(1,) * (len(full) - len(shape)) + shape for shape in shapes]
    loops: list[tuple[int, list[bool]]] = []  # an extent, and which operands move along it
    for axis, size in enumerate(full):
        moves = [shape[axis] > 1 for shape in aligned]
        if loops and loops[-1][1] == moves:
            loops[-1] = (loops[-1][0] * size, moves)
        elif size > 1:
            loops.append((size, moves))
    with contextlib.ExitStack() as nest:
        indices: list[Expr] = [0] * len(shapes)
        for extent, moves in loops:
            i = nest.enter_context(k.loop("i", extent))
            indices = [
                old * extent + i if m else old for old, m in zip(indices, moves, strict=True)
            ]
        yield indices
