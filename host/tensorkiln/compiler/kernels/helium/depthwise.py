"""Depthwise convolution, eight channels at a time: one vector of even ones, one of odd."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.compiler.ir.layers import Conv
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
from tensorkiln.compiler.kernels.rows import Row, by_single_rows, suits_rows
from tensorkiln.hardware import Hardware
from tensorkiln.tensors import Array

_INPUT, _OUTPUT, _PIXELS, _SCALAR = "r0", "r2", "r3", "r4"


def depthwise(layer: Conv, _: Hardware) -> Iterator[Candidate]:
    if suits_rows(layer) and layer.is_int8 and layer.window.taps <= 100:  # a loop's reach
        yield by_single_rows(
            layer, VECTORS, _Routine(layer).emit, "vmull-rows", "VMULL, 8 channels", 1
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
        self._requantizer.set_limits(asm, 16, _SCALAR)
        if self._rest:
            asm(f"movs {_SCALAR}, #{self._rest}")
            asm(f"vctp.16 {_SCALAR}")
        windows = Cursor(asm, _INPUT, REACH)
        windows.move(-REACH[0])
        with asm.repeat(_PIXELS, row.pixels), windows.advancing(row.step - 8 * self._blocks):
            if self._blocks:
                with low_overhead_loop(asm, self._blocks), windows.advancing(8):
                    self._emit_block(asm, windows, row.taps, is_partial=False)
            if self._rest:
                self._emit_block(asm, windows, row.taps, is_partial=True)
            asm.add(_OUTPUT, layer.output_step - 8 * len(stream))
            asm.add(STREAM, -stream.nbytes)
        return asm.routine(
            "row",
            f"{row.pixels} window(s) of {len(row.taps)} taps on {layer.filters} channels.",
            ["const int8_t *windows", "const uint32_t *weights", "int8_t *output"],
            CFallback(HAS_HELIUM, self._in_c(row, stream.shape[1]), (CODE,)),
        )

    def _emit_block(
        self, asm: Thumb2, windows: Cursor, taps: Sequence[int], is_partial: bool
    ) -> None:
        for total in ("q0", "q1"):
            asm(f"vldrw.u32 {total}, [{STREAM}], #16", "biases")
        for offset in taps:
            predicated(asm, is_partial, "vldrb", f".s16 q2, {windows.at(offset)}")
            asm(f"vldrb.s16 q3, [{STREAM}], #8")
            for half, total in (("b", "q0"), ("t", "q1")):
                asm(f"vmull{half}.s16 q4, q2, q3")
                asm(f"vadd.i32 {total}, {total}, q4")
        for half, total in (("b", "q0"), ("t", "q1")):
            self._requantizer.scale(asm, [total], ("q3", "q4", "q5"), _SCALAR)
            asm(f"vqmovn{half}.s32 q2, {total}")
        self._requantizer.limit(asm, ["q2"], 16, _SCALAR)
        predicated(asm, is_partial, "vstrb", f".16 q2, [{_OUTPUT}], #8")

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
