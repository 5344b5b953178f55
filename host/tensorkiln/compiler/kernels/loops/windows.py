"""Addressing for kernels that slide a window over an image."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.windows import Axis, Window
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, unravel


@dataclass(frozen=True)
class Position:
    image: Expr
    y: Expr
    x: Expr


def each_position(k: KernelBuilder, window: Window) -> Iterator[tuple[Position, Expr]]:
    """Loops over the output. Yields once: the position, and its flat index."""
    rows, columns = window.rows.outputs, window.columns.outputs
    with k.loop("image", window.batch) as image, k.loop("y", rows) as y, k.loop("x", columns) as x:
        yield Position(image, y, x), (image * rows + y) * columns + x


def position_at(k: KernelBuilder, window: Window, index: Expr) -> Position:
    if all(a.taps == a.stride == 1 and a.size == a.outputs for a in (window.rows, window.columns)):
        return Position(0, 0, index)  # as if it were one long row
    image, y, x = unravel(index, (window.batch, window.rows.outputs, window.columns.outputs))
    return Position(k.let("image", image), k.let("y", y), k.let("x", x))


def origin(axis: Axis, output: Expr) -> Expr:
    """The input coordinate of a window's first tap, which is negative in the padding."""
    return output * axis.stride - axis.padding


def pixel_offset(window: Window, image: Expr, row: Expr, column: Expr) -> Expr:
    return ((image * window.rows.size + row) * window.columns.size + column) * window.channels


def is_interior(axis: Axis, output: Expr) -> list[Expr]:
    """The conditions for a window to touch no padding."""
    interior = axis.interior
    return _within(output, interior.start, interior.stop, axis)


def is_inside(axis: Axis, coordinate: Expr) -> list[Expr]:
    return _within(coordinate, 0, axis.size, axis)


def _within(value: Expr, start: int, stop: int, axis: Axis) -> list[Expr]:
    """Only at an end of the axis that has padding is there anything to test."""
    tests = [tirx.convert(value) >= start] if axis.padding else []
    return [*tests, tirx.convert(value) < stop] if axis.padding_after else tests
