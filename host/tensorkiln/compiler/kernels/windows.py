"""Addressing for kernels that slide a window over an image."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tensorkiln.compiler.importers.graph import Expr
from tensorkiln.compiler.importers.layers import Axis, Window, Windowed
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place, unravel


@dataclass(frozen=True)
class Position:
    image: Expr
    y: Expr
    x: Expr


def image_tensors(k: KernelBuilder, layer: Windowed) -> tuple[Place, Place]:
    window, (input_dtype, output_dtype) = layer.window, layer.dtypes
    pixels = window.batch * window.rows.size * window.columns.size
    source = k.tensor("input", input_dtype, pixels * window.channels)
    result = k.tensor("output", output_dtype, span(layer, window.positions))
    return Place(source), Place(result)


def span(layer: Windowed, pixels: int) -> int:
    """Elements from the first of so many output pixels to the end of the last."""
    return (pixels - 1) * layer.output_step + layer.filters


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
    output, interior = tirx.convert(output), axis.interior
    return [output >= interior.start] * (interior.start > 0) + [output < interior.stop] * (
        interior.stop < axis.outputs
    )


def is_inside(axis: Axis, coordinate: Expr) -> list[Expr]:
    coordinate = tirx.convert(coordinate)
    overhangs = axis.interior.stop < axis.outputs
    return [coordinate >= 0] * (axis.padding > 0) + [coordinate < axis.size] * overhangs
