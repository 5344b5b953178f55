"""Depthwise convolution, eight channels at a time: one vector of even ones, one of odd."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.helium.requantize import Requantizer
from tensorkiln.compiler.kernels.helium.vectors import REACH, VECTORS, predicated, streamed
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.loops.rows import ROW_PARAMETERS, Lines, Row, by_rows, suits_rows
from tensorkiln.compiler.kernels.program import Candidate, Helper
from tensorkiln.compiler.kernels.routines import Address, Cursor, Register, Routine
from tensorkiln.compiler.kernels.routines.instruction_sets.helium import HELIUM
from tensorkiln.compiler.kernels.weights.packing import bytes_as_words, word_stream
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

_MOST_PAIRED_TAPS = 49  # for a loop's reach


def depthwise(layer: Conv, machine: Machine) -> Iterator[Candidate]:
    if suits_rows(layer) and layer.is_int8 and layer.window.taps <= 100:  # a loop's reach
        emit = _Routine(layer, machine).emit
        yield by_rows(
            layer, Lines(layer, VECTORS), emit, "vmull-rows", "VMULL, 8 channels", machine
        )


class _Routine:
    def __init__(self, layer: Conv, machine: Machine) -> None:
        self._layer, self._requantizer, self._machine = layer, Requantizer(layer), machine
        self._blocks, self._rest = divmod(layer.filters, 8)

    def emit(self, k: KernelBuilder, row: Row, windows: Place, output: Place) -> None:
        stream = self._stream()
        k.call(
            self._routine(row, stream),
            windows.pointer(),
            Place(k.constant("weights", stream)).pointer(),
            output.pointer(self._layer.span(row.pixels)),
        )

    def _stream(self) -> Array:
        layer = self._layer

        def blocked(values: Array) -> Array:
            padding = [(0, -layer.filters % 8)] + [(0, 0)] * (values.ndim - 1)
            return np.pad(values, padding).reshape(-1, 8, *values.shape[1:])

        bias, multipliers, shifts = map(
            blocked, (layer.folded_bias, layer.multipliers, layer.shifts)
        )
        return word_stream(
            bias[:, 0::2],
            bias[:, 1::2],
            bytes_as_words(blocked(layer.matrix).swapaxes(1, 2)),
            *self._requantizer.stream(multipliers[:, 0::2], shifts[:, 0::2]),
            *self._requantizer.stream(multipliers[:, 1::2], shifts[:, 1::2]),
        )

    def _routine(self, row: Row, stream: Array) -> Helper:
        r, layer = Routine(HELIUM, self._machine, ROW_PARAMETERS), self._layer
        lanes = r("vctp.16", r.constant(self._rest)) if self._rest else None
        zero, output = r.constant(self._requantizer.zero_point & 0xFFFF), r.arguments[2]
        windows = Cursor(r, r.arguments[0], REACH)
        windows.move(-REACH[0])
        pairs = row.pixels // 2 if len(row.taps) <= _MOST_PAIRED_TAPS else 0
        for pixels, turns in ((2, pairs), (1, row.pixels - 2 * pairs)):
            if not turns:
                continue
            with r.repeat(turns), windows.advancing(pixels * row.step - 8 * self._blocks):
                outputs = [output, *(r.plus(output, layer.output_step) for _ in range(pixels - 1))]
                if self._blocks:
                    with r.repeat(self._blocks, is_in_hardware=True), windows.advancing(8):
                        self._emit_block(r, row, windows, outputs, zero, None)
                if self._rest:
                    self._emit_block(r, row, windows, outputs, zero, lanes)
                r.advance(output, pixels * layer.output_step - 8 * len(stream))
                r.advance(r.arguments[1], -stream.nbytes)
        purpose = f"{row.pixels} window(s) of {len(row.taps)} taps on {layer.filters} channels."
        return r.finish("row", purpose)

    def _emit_block(
        self,
        r: Routine,
        row: Row,
        windows: Cursor,
        outputs: Sequence[Register],
        zero: Register,
        lanes: Register | None,
    ) -> None:
        """Two neighbours share the loads of the weights, and of the inputs under both."""
        requantizer, held = self._requantizer, dict[int, Register]()
        sums = [[streamed(r, "vldrw.u32", 16)] * len(outputs) for _ in "bt"]  # by half and pixel
        for tap in row.taps:
            weights = streamed(r, "vldrb.s16", 8)
            for pixel in range(len(outputs)):
                if (offset := tap + pixel * row.step) not in held:
                    held = dict(list(held.items())[-1:])  # there are registers for two
                    held[offset] = predicated(r, "vldrb.s16", lanes, windows.at(offset))
                for half, totals in zip("bt", sums, strict=True):
                    products = r(f"vmull{half}.s16", held[offset], weights)
                    totals[pixel] = r("vadd.i32", totals[pixel], products)
        evens, odds = (requantizer.scale(r, totals, requantizer.load(r)) for totals in sums)
        for even, odd in zip(evens, odds, strict=True):
            r("vqmovnt.s32", r("vqmovnb.s32", even, even), odd)
        if (self._layer.output.low, self._layer.output.high) == (-128, 127):
            shifted = [r("vqadd.s16 r", each, zero) for each in evens]
            codes = [r("vqmovnb.s16", each, each) for each in shifted]
        else:
            limits = requantizer.limits(r, 16)
            codes = [requantizer.limited(r, each, 16, limits, zero) for each in evens]
        for vector, output in zip(codes, outputs, strict=True):
            predicated(r, "vstrb.s16", lanes, vector, Address(output, 8, "after"))
