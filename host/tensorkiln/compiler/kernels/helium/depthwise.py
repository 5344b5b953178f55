"""Depthwise convolution, eight channels at a time: one vector of even ones, one of odd."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.assembly import CFallback, Cursor, Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.helium.assembly import (
    HAS_HELIUM,
    REACH,
    STREAM,
    VECTORS,
    low_overhead_loop,
    predicated,
)
from tensorkiln.compiler.kernels.helium.requantize import CODE, Requantizer
from tensorkiln.compiler.kernels.packing import bytes_as_words, word_stream
from tensorkiln.compiler.kernels.program import Candidate, Helper
from tensorkiln.compiler.kernels.rows import Lines, Row, by_rows, suits_rows
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

_INPUT, _OUTPUTS, _PIXELS, _SCALAR, _ZERO_POINT = "r0", ("r2", "r5"), "r3", "r4", "r6"
_SPARE = "q4", "q5", "q6"
_MOST_PAIRED_TAPS = 49  # for a loop's reach


def depthwise(layer: Conv, machine: Machine) -> Iterator[Candidate]:
    if suits_rows(layer) and layer.is_int8 and layer.window.taps <= 100:  # a loop's reach
        emit = _Routine(layer).emit
        yield by_rows(
            layer, Lines(layer, VECTORS), emit, "vmull-rows", "VMULL, 8 channels", machine
        )


class _Routine:
    def __init__(self, layer: Conv) -> None:
        self._layer, self._requantizer = layer, Requantizer(layer)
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
        asm, layer = Thumb2(float_registers=True), self._layer
        if self._rest:
            asm(f"movs {_SCALAR}, #{self._rest}")
            asm(f"vctp.16 {_SCALAR}")
        asm.set(_ZERO_POINT, self._requantizer.zero_point & 0xFFFF)
        windows = Cursor(asm, _INPUT, REACH)
        windows.move(-REACH[0])
        pairs = row.pixels // 2 if len(row.taps) <= _MOST_PAIRED_TAPS else 0
        for outputs, turns in ((_OUTPUTS, pairs), (_OUTPUTS[:1], row.pixels - 2 * pairs)):
            if turns:
                self._emit_pixels(asm, row, windows, outputs, turns, stream)
        return asm.routine(
            "row",
            f"{row.pixels} window(s) of {len(row.taps)} taps on {layer.filters} channels.",
            ["const int8_t *windows", "const uint32_t *weights", "int8_t *output"],
            CFallback(HAS_HELIUM, self._in_c(row, stream.shape[1]), (CODE,)),
        )

    def _emit_pixels(
        self,
        asm: Thumb2,
        row: Row,
        windows: Cursor,
        outputs: Sequence[str],
        turns: int,
        stream: Array,
    ) -> None:
        pixels, step = len(outputs), self._layer.output_step
        with asm.repeat(_PIXELS, turns), windows.advancing(pixels * row.step - 8 * self._blocks):
            for other in outputs[1:]:
                asm.add(other, step, outputs[0])
            if self._blocks:
                with low_overhead_loop(asm, self._blocks), windows.advancing(8):
                    self._emit_block(asm, row, windows, outputs, is_partial=False)
            if self._rest:
                self._emit_block(asm, row, windows, outputs, is_partial=True)
            asm.add(outputs[0], pixels * step - 8 * len(stream))
            asm.add(STREAM, -stream.nbytes)

    def _emit_block(
        self, asm: Thumb2, row: Row, windows: Cursor, outputs: Sequence[str], is_partial: bool
    ) -> None:
        """Two neighbours share the loads of the weights, and of the inputs under both."""
        sums = [("q0", "q1"), ("q2", "q3")][: len(outputs)]
        for total in sums[-1]:
            asm(f"vldrw.u32 {total}, [{STREAM}], #16", "biases wait in the last pixel's sums")
        held: list[tuple[int | None, str]] = [(None, "q6"), (None, "q7")]  # the older first
        for tap in row.taps:
            asm(f"vldrb.s16 q4, [{STREAM}], #8")
            for pixel, totals in enumerate(sums):
                if (offset := tap + pixel * row.step) not in dict(held):
                    held = [held[1], (offset, held[0][1])]
                    predicated(asm, is_partial, "vldrb", f".s16 {held[1][1]}, {windows.at(offset)}")
                for half, total, bias in zip("bt", totals, sums[-1], strict=True):
                    asm(f"vmull{half}.s16 q5, {dict(held)[offset]}, q4")
                    asm(f"vadd.i32 {total}, {bias if tap == row.taps[0] else total}, q5")
        for totals in zip(*sums, strict=True):
            self._requantizer.load(asm, _SPARE, _SCALAR)
            self._requantizer.scale(asm, totals, _SPARE, _SCALAR)
        for even, odd in sums:
            asm(f"vqmovnb.s32 {even}, {even}")
            asm(f"vqmovnt.s32 {even}, {odd}")
        results, codes = [even for even, _ in sums], self._layer.output
        if (codes.low, codes.high) == (-128, 127):
            for result in results:
                asm(f"vqadd.s16 {result}, {result}, {_ZERO_POINT}")
                asm(f"vqmovnb.s16 {result}, {result}")
        else:
            self._requantizer.set_limits(asm, 16, _SCALAR)
            self._requantizer.limit(asm, results, 16, _ZERO_POINT)
        for result, output in zip(results, outputs, strict=True):
            predicated(asm, is_partial, "vstrb", f".16 {result}, [{output}], #8")

    def _in_c(self, row: Row, words: int) -> str:
        layer, taps, each = self._layer, len(row.taps), self._requantizer.words
        constants = f"(block + {8 + 2 * taps} + c % 2 * {each})"
        return f"""\
static const int32_t taps[] = {{{", ".join(map(str, row.taps))}}};
for (int32_t pixel = 0; pixel < {row.pixels}; pixel++) {{
    for (int32_t c = 0; c < {layer.filters}; c++) {{
        const uint32_t *block = weights + c / 8 * {words};
        uint32_t total = block[c % 2 * 4 + c % 8 / 2];
        for (int32_t tap = 0; tap < {taps}; tap++) {{
            const int8_t weight = ((const int8_t *)(block + 8))[tap * 8 + c % 8];
            total += (uint32_t)(windows[pixel * {row.step} + taps[tap] + c] * weight);
        }}
        output[pixel * {layer.output_step} + c] =
            {self._requantizer.in_c("total", constants, "c % 8 / 2")};
    }}
}}"""
