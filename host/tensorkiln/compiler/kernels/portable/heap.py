"""A binary heap of indices, in a kernel's scratch."""

from collections.abc import Callable

from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, wide

Order = Callable[[Expr, Expr], Expr]  # whether the first index comes after the second


def descending(value: Callable[[Expr], Expr]) -> Order:
    """Of equal values, the lower index comes first."""
    return lambda a, b: tirx.any(value(a) < value(b), tirx.all(value(a) == value(b), a > b))


def ascending(value: Callable[[Expr], Expr]) -> Order:
    return lambda a, b: tirx.any(value(a) > value(b), tirx.all(value(a) == value(b), a > b))


class Heap:
    """Where the order has ties, they fall as in the heaps of GCC's C++ library."""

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

    def push(self, index: Expr) -> None:
        hole = self._k.variable("hole", self.size)
        self._k.store(self._size, 0, self.size + 1)
        self._lift(hole, index, 0)

    def pop(self, name: str) -> Expr:
        first = self._k.let(name, self.first)
        self._k.store(self._size, 0, self.size - 1)
        self._refill(0, self._k.let("last", self._item(self.size)))
        return first

    def keep_last(self, count: int, indices: int) -> None:
        """Fills it with the `count` indices that come last, as std::partial_sort does."""
        k = self._k
        with k.loop("i", count) as i:
            k.store(self._items, i, i)
        k.store(self._size, 0, count)
        if count > 1:
            with k.loop("i", count // 2) as i:
                top = k.let("top", count // 2 - 1 - i)
                self._refill(top, k.let("item", self._item(top)))
        if count < indices:
            with k.loop("i", indices, count) as i, k.when(self._is_after(i, self.first)):
                self._refill(0, i)

    def _refill(self, top: Expr, index: Expr) -> None:
        """A hole at `top` sinks to the bottom, and the index rises from there."""
        k, hole = self._k, self._k.variable("hole", top)
        with k.as_long_as(2 * hole[0] + 1 < self.size):
            left = k.let("left", 2 * hole[0] + 1)
            is_behind = self._is_after(self._item(left + 1), self._item(left))
            is_left = tirx.any(left + 1 == self.size, is_behind)
            self._move(hole, k.let("child", tirx.Select(is_left, left, left + 1)))
        self._lift(hole, index, top)

    def _lift(self, hole: Expr, index: Expr, top: Expr) -> None:
        k, parent = self._k, (hole[0] - 1) >> 1
        with k.as_long_as(tirx.all(hole[0] > top, self._is_after(self._item(parent), index))):
            self._move(hole, parent)
        k.store(self._items, hole[0], index)

    def _move(self, hole: Expr, to: Expr) -> None:
        self._k.store(self._items, hole[0], self._item(to))
        self._k.store(hole, 0, to)

    def _item(self, place: Expr) -> Expr:
        return wide(self._items[place])
