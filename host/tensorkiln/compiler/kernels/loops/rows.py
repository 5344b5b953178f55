"""Depthwise convolution, a band of output rows at a time, from input rows with their padding."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import Weighted
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.loops.copiers import Copier
from tensorkiln.compiler.kernels.loops.windows import is_inside, origin, pixel_offset
from tensorkiln.compiler.kernels.program import Candidate, Kernel
from tensorkiln.compiler.kernels.selection.estimates import estimated
from tensorkiln.machine import Machine

ROW_PARAMETERS = ("const int8_t *windows", "const uint32_t *weights", "int8_t *output")
MAX_TAPS = 128  # they are unrolled


@dataclass(frozen=True)
class Row:
    """How the windows of an output row lie in memory. Each filter has a channel of its own."""

    pixels: int
    step: int  # from one window to the next
    taps: tuple[int, ...]  # from a window's first element
    width: int  # taps in a row of the window
    band: int  # rows that are done at once
    band_step: int  # from the windows of one to those of the next


# Takes the row's first window and its first output.
RowEmitter = Callable[[KernelBuilder, Row, Place, Place], None]


def by_rows(
    layer: Weighted, lines: "Lines", emit: RowEmitter, key: str, method: str, machine: Machine
) -> Candidate:
    window, band = lines.window, lines.row.band
    bands = -(-window.rows.outputs // band)

    def build() -> Kernel:
        k = KernelBuilder()
        source, result = k.tensors(layer)
        lines.declare(k)
        with k.loop("image", window.batch) as image, k.loop("band", bands) as index:
            y = index * band
            if window.rows.outputs % band:  # the last band steps back, to be whole
                y = k.let("y", tirx.min(y, window.rows.outputs - band))
            first = (image * window.rows.outputs + y) * window.columns.outputs
            emit(k, lines.row, lines.load(k, source, image, y), result + first * layer.output_step)
        return k.finish("depthwise", method, layer.multiply_adds)

    return estimated(key, build, machine, lines.nbytes)


def suits_rows(layer: Weighted) -> bool:
    return layer.is_depthwise and layer.window.taps <= MAX_TAPS


class Lines:
    """The input rows under a band of output rows: in place, or else copied into a line buffer."""

    def __init__(self, layer: Weighted, copier: Copier, band: int = 1) -> None:
        window = layer.window.upright()
        self.window, self._layer = window, layer
        itemsize = np.dtype(layer.dtypes[0]).itemsize
        self._copier = copier.for_multiples(layer.filters * itemsize)
        rows, columns = window.rows, window.columns
        self._width = columns.extent
        self._length = self._width * layer.filters
        is_copied = window.is_padded or layer.group_filters > 1
        # A single row needs none of those that its dilation skips.
        self._spacing = rows.dilation if band == 1 and is_copied else 1
        self._height = ((band - 1) * rows.stride + rows.span - 1) // self._spacing + 1
        self.nbytes = self._height * self._length * itemsize if is_copied else 0
        pitch = self._length if is_copied else columns.size * layer.filters
        row_step = pitch * rows.dilation // self._spacing
        self.row = Row(
            columns.outputs,
            columns.stride * layer.filters,
            tuple(
                ky * row_step + kx * columns.dilation * layer.filters
                for ky, kx in np.ndindex(rows.taps, columns.taps)
            ),
            columns.taps,
            band,
            pitch * rows.stride,
        )

    def declare(self, k: KernelBuilder) -> None:
        if self.nbytes:
            count = self._height * self._length
            self._lines = Place(k.scratch("lines", self._layer.dtypes[0], count))
            if self.window.columns.is_padded:
                self._copier.fill(k, self._lines, self._layer.padding, count)

    def load(self, k: KernelBuilder, source: Place, image: Expr, y: Expr) -> Place:
        window, rows, filters = self.window, self.window.rows, self._layer.filters
        if not self.nbytes:
            return source.plus(pixel_offset(window, image, origin(rows, y), 0))
        margin = min(window.columns.padding, self._width)
        pixels = min(window.columns.size, self._width - margin)
        advance = self.row.band * rows.stride
        is_steady = rows.outputs % self.row.band == 0 and rows.outputs > self.row.band
        kept = self._height - advance if self._spacing == 1 and is_steady else 0

        def from_input() -> None:
            row = k.let("row", origin(rows, y) + ky * self._spacing)
            k.either(
                is_inside(rows, row),
                lambda: self._copy(k, line, source + pixel_offset(window, image, row, 0), pixels),
                lambda: self._copier.fill(k, line, self._layer.padding, pixels * filters),
            )

        def from_below() -> None:
            self._copier.copy(k, line, line + advance * self._length, pixels * filters)

        with k.loop("ky", self._height) as ky:
            line = self._lines + ky * self._length + margin * filters
            if kept > 0:  # rows that were read once are not read again, so the output may take them
                k.either([y > 0, tirx.convert(ky) < kept], from_below, from_input)
            else:
                from_input()
        return self._lines

    def _copy(self, k: KernelBuilder, line: Place, source: Place, pixels: int) -> None:
        count, copies = pixels * self.window.channels, self._layer.group_filters
        if copies == 1:
            self._copier.copy(k, line, source, count)
            return
        with k.loop("i", count) as i:
            value = k.let("value", source[i])
            for copy in k.unrolled("copy", copies, by=4):
                k.put(line + i * copies + copy, value)
