"""A binary heap of indices, in a kernel's scratch."""

from collections.abc import Callable

from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.builder import KernelBuilder, wide

Order = Callable[[Expr, Expr], Expr]  # whether the first index comes after the second


def descending(value: Callable[[Expr], Expr]) -> Order:
    """Of equal values, the lower index comes first."""
    return lambda a, b: tirx.any(value(a) < value(b), tirx.all(value(a) == value(b), a > b))


def ascending(value: Callable[[Expr], Expr]) -> Order:
    return lambda a, b: tirx.any(value(a) > value(b), tirx.all(value(a) == value(b), a > b))


class Heap:
    """Where the order has ties, they fall as in the priority queue of GCC's C++ library."""

    def __init__(self, k: KernelBuilder, capacity: int, indices: int, is_after: Order) -> None:
        self._k, self._is_after = k, is_after
        self._items = k.scratch("heap", "uint16" if indices <= 2**16 else "int32", capacity)
        self._size = k.variable("size", 0)

    @property
    def size(self) -> Expr:
        return self._size[0]

    @property
    def first(self) -> Expr:
        return self._item(0)

    def clear(self) -> None:
        self._k.store(self._size, 0, 0)

    def push(self, index: Expr) -> None:
        hole = self._k.variable("hole", self.size)
        self._k.store(self._size, 0, self.size + 1)
        self._lift(hole, index)

    def pop(self, name: str) -> Expr:
        """The hole that the first leaves sinks to the bottom, and the last item rises from it."""
        k = self._k
        first, hole = k.let(name, self.first), k.variable("hole", 0)
        k.store(self._size, 0, self.size - 1)
        with k.as_long_as(2 * hole[0] + 1 < self.size):
            left = k.let("left", 2 * hole[0] + 1)
            is_behind = self._is_after(self._item(left + 1), self._item(left))
            is_left = tirx.any(left + 1 == self.size, is_behind)
            self._move(hole, k.let("child", tirx.Select(is_left, left, left + 1)))
        self._lift(hole, k.let("last", self._item(self.size)))
        return first

    def _lift(self, hole: Expr, index: Expr) -> None:
        k, parent = self._k, (hole[0] - 1) >> 1
        with k.as_long_as(tirx.all(hole[0] > 0, self._is_after(self._item(parent), index))):
            self._move(hole, parent)
        k.store(self._items, hole[0], index)

    def _move(self, hole: Expr, to: Expr) -> None:
        self._k.store(self._items, hole[0], self._item(to))
        self._k.store(hole, 0, to)

    def _item(self, place: Expr) -> Expr:
        return wide(self._items[place])
