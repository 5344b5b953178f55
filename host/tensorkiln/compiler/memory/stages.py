"""What a layer is when it makes one row of its output at a time."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.compiler.importers import formulas
from tensorkiln.compiler.importers.layers import (
    Axis,
    Elementwise,
    Layer,
    PixelSum,
    Pool,
    TabledAdd,
    Weighted,
    Window,
    Windowed,
)


@dataclass(frozen=True)
class Reading:
    """How a layer reads an input that has `rows.size` rows."""

    rows: Axis
    dtype: str
    channels: int = 1
    left: int = 0  # elements of padding beside each row
    right: int = 0
    fill: int | None = None  # what padding holds, if the layer reads any


class Stage:
    """A layer that takes rows in order. One that sums them all has no rows of its own to give."""

    reading: Reading
    dtype: str  # of its output
    row_step: int  # elements from one row of its output to the next
    row_span: int  # from the first that it writes of a row to the last

    def for_row(self, length: int) -> Layer:
        """The layer for one row, given the elements from one input row to the next."""
        raise NotImplementedError


def stage_of(layer: Layer | None, rows: int | None) -> Stage | None:
    """`rows` are those of its inputs, if an earlier stage has made any."""
    if isinstance(layer, Pool) and rows and _is_global_mean(layer):
        window = layer.window
        pixels = window.rows.size * window.columns.size
        total = PixelSum(pixels, window.channels, layer.output.dtype)
        return SumStage.of(total, rows, _mean(layer, pixels))
    if isinstance(layer, Windowed):
        return _WindowStage.of(layer)
    if isinstance(layer, PixelSum) and rows:
        return SumStage.of(layer, rows, None)
    if isinstance(layer, TabledAdd | Elementwise) and rows:
        return _ElementStage.of(layer, rows)
    return None


class _WindowStage(Stage):
    @classmethod
    def of(cls, layer: Windowed) -> Stage | None:
        is_planar = isinstance(layer, Weighted) and layer.is_planar
        counts_taps = isinstance(layer, Pool) and layer.reduction == "average"
        if is_planar or layer.window.batch > 1 or (counts_taps and layer.window.is_padded):
            return None
        return cls(layer)

    def __init__(self, layer: Windowed) -> None:
        window = layer.window.upright()
        if window is not layer.window and isinstance(layer, Weighted):
            layer = replace(layer, weights=layer.weights.swapaxes(1, 2))
        self._layer, columns = replace(layer, window=window), window.columns
        self._width = (columns.outputs - 1) * columns.stride + columns.span
        source, self.dtype = layer.dtypes
        fill = layer.padding if isinstance(layer, Weighted) else int(np.iinfo(source).min)
        self.reading = Reading(
            window.rows,
            source,
            window.channels,
            columns.padding * window.channels,
            max(self._width - columns.padding - columns.size, 0) * window.channels,
            fill if window.is_padded else None,
        )
        self.row_step = columns.outputs * layer.output_step
        self.row_span = self.row_step - layer.output_step + layer.filters

    def for_row(self, length: int) -> Layer:
        window, rows = self._layer.window, self._layer.window.rows
        width = length // window.channels if rows.span > 1 else self._width
        return replace(
            self._layer,
            window=Window(
                1,
                Axis(rows.span, 1, rows.taps, dilation=rows.dilation),
                replace(window.columns, size=width, padding=0),
                window.channels,
            ),
        )


class _ElementStage(Stage):
    @classmethod
    def of(cls, layer: TabledAdd | Elementwise, rows: int) -> Stage | None:
        if isinstance(layer, TabledAdd):
            count, rest = divmod(layer.count, rows)
            return None if rest else cls(replace(layer, count=count), rows, count, "int8", "int8")
        (dtype, shape), *others = layer.operands
        count, rest = divmod(math.prod(shape), rows)
        if rest or any(other != (dtype, shape) for other in others):
            return None
        row = replace(layer, operands=((dtype, (count,)),) * len(layer.operands))
        return cls(row, rows, count, dtype, layer.dtype)

    def __init__(self, row: Layer, rows: int, count: int, source: str, dtype: str) -> None:
        self._row, self.reading, self.dtype = row, Reading(Axis(rows, rows), source), dtype
        self.row_step = self.row_span = count

    def for_row(self, length: int) -> Layer:
        return self._row


class SumStage(Stage):
    """Adds each row to sums, from which `finish`, if there is one, makes the output."""

    @classmethod
    def of(cls, layer: PixelSum, rows: int, finish: Layer | None) -> Stage | None:
        return None if layer.pixels % rows else cls(layer, rows, finish)

    def __init__(self, layer: PixelSum, rows: int, finish: Layer | None) -> None:
        self._row = replace(layer, pixels=layer.pixels // rows, accumulates=True)
        self.reading, self.dtype, self.finish = (
            Reading(Axis(rows, rows), layer.dtype),
            "int32",
            finish,
        )
        self.row_step, self.row_span = 0, layer.channels

    def for_row(self, length: int) -> Layer:
        return self._row


def _is_global_mean(pool: Pool) -> bool:
    axes = pool.window.rows, pool.window.columns
    is_whole = all(a.outputs == 1 and a.taps == a.size and not a.padding for a in axes)
    return is_whole and pool.reduction == "average" and pool.window.batch == 1


def _mean(pool: Pool, count: int) -> Layer:
    codes = pool.output
    return Elementwise(
        "mean",
        lambda _, total: formulas.clamp(formulas.mean(total, count), codes.low, codes.high),
        (("int32", (pool.window.channels,)),),
        codes.dtype,
    )
