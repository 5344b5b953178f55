"""Depthwise convolution, four channels at a time, with two taps in each SMLAD."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.compiler.ir.trained import is_updatable
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.assembly import Cursor, Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.dsp.requantize import AnyConstants, Requantizer
from tensorkiln.compiler.kernels.movers import BlockMover
from tensorkiln.compiler.kernels.packing import pack_halves, word_stream
from tensorkiln.compiler.kernels.program import Candidate, Helper
from tensorkiln.compiler.kernels.rows import Lines, Row, by_rows, suits_rows
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

_INPUT, _STREAM, _OUTPUT = Thumb2.REGISTERS[:3]
_SPARE, _SUMS, _COUNTER = Thumb2.REGISTERS[3:8], Thumb2.REGISTERS[8:12], Thumb2.REGISTERS[12]


def depthwise(layer: Conv, machine: Machine) -> Iterator[Candidate]:
    if suits_rows(layer) and layer.filters >= 4 and Requantizer.can_handle(layer):
        lines, method = Lines(layer, BlockMover()), "SMLAD, 4 channels by 2 taps"
        yield by_rows(layer, lines, _Routine(layer).emit, "smlad-rows", method, machine)


class _Routine:
    """Channels that do not fill a word are the last lanes of one that overlaps the one before."""

    def __init__(self, layer: Conv) -> None:
        self._layer = layer
        self._requantizer = AnyConstants(layer, False) if is_updatable() else Requantizer(layer)
        self._words, self._rest = divmod(layer.filters, 4)

    def emit(self, k: KernelBuilder, row: Row, windows: Place, output: Place) -> None:
        whole = np.arange(4 * self._words).reshape(-1, 4)
        last = np.arange(self._layer.filters - 4, self._layer.filters)[None]
        parts = [self._stream(whole, 4)]
        if self._rest:
            parts.append(self._stream(last, self._rest))
        stream = np.concatenate(parts)
        k.call(
            self._routine(row, stream.nbytes),
            windows.pointer(),
            Place(k.constant("weights", stream)).pointer(),
            output.pointer(self._layer.span(row.pixels)),
        )

    def _stream(self, filters: Array, lanes: int) -> Array:
        """For [word, lane] filters."""
        taps, paired = self._layer.matrix[filters].swapaxes(1, 2), self._layer.window.taps // 2 * 2
        return word_stream(
            self._layer.folded_bias[filters],
            pack_halves(taps[:, 0:paired:2], taps[:, 1:paired:2]),
            pack_halves(taps[:, paired:, :2], taps[:, paired:, 2:]),
            self._requantizer.words[filters[:, 4 - lanes :]],
        ).ravel()

    def _routine(self, row: Row, stream_bytes: int) -> Helper:
        asm, layer, done = Thumb2(), self._layer, 4 * self._words
        asm.add("r3", row.pixels * layer.output_step, _OUTPUT)
        asm.push(["r3"], "where the row ends")
        top = asm.label(row.pixels)
        with asm.repeat(_COUNTER, self._words):
            self._emit_word(asm, row.taps, lanes=4)
            asm.add(_INPUT, 4)
            asm.add(_OUTPUT, 4)
        if self._rest:
            asm.add(_INPUT, self._rest - 4)
            self._emit_word(asm, row.taps, lanes=self._rest)
        asm.add(_INPUT, row.step - (layer.filters - 4 if self._rest else done))
        asm.add(_OUTPUT, layer.output_step - done)
        asm.add(_STREAM, -stream_bytes)
        asm("ldr r3, [sp]")
        asm(f"cmp r3, {_OUTPUT}")
        asm(f"bne {top}")
        return asm.routine(
            "row",
            f"{row.pixels} window(s) of {len(row.taps)} taps on {layer.filters} channels.",
            ["const int8_t *windows", "const uint32_t *weights", "int8_t *output"],
        )

    def _emit_word(self, asm: Thumb2, offsets: Sequence[int], lanes: int) -> None:
        a, b, pair, *weights = _SPARE
        asm(f"ldm {_STREAM}!, {{{', '.join(_SUMS)}}}", "biases")

        def load_weights() -> None:
            for register in weights:
                asm(f"ldr {register}, [{_STREAM}], #4")

        for first, second in zip(offsets[0::2], offsets[1::2], strict=False):
            asm.load(a, _INPUT, first)
            asm.load(b, _INPUT, second)
            load_weights()
            asm(f"pkhbt {pair}, {a}, {b}, lsl #16", "channels 0 and 1 of two taps")
            asm(f"pkhtb {b}, {b}, {a}, asr #16", "channels 2 and 3")
            for lane, total in enumerate(_SUMS):
                if lane == 2:
                    load_weights()
                asm(f"sxtb16 {a}, {(pair, b)[lane // 2]}{', ror #8' * (lane % 2)}")
                asm(f"smlad {total}, {a}, {weights[lane % 2]}, {total}")
        if len(offsets) % 2:
            asm.load(a, _INPUT, offsets[-1])
            load_weights()
            for lane in (0, 1):
                asm(f"sxtb16 {b}, {a}{', ror #8' if lane else ''}")
                asm(f"smlabb {_SUMS[lane]}, {b}, {weights[lane]}, {_SUMS[lane]}")
                asm(f"smlatt {_SUMS[lane + 2]}, {b}, {weights[lane]}, {_SUMS[lane + 2]}")
        stream = Cursor(asm, _STREAM, range(Thumb2.MAX_OFFSET))
        for index, total in enumerate(_SUMS[-lanes:]):
            self._requantizer.load(asm, stream, _SPARE, is_first=index == 0)
            self._requantizer.store(asm, total, _SPARE, f"[{_OUTPUT}, #{index}]")
        stream.move(stream.read)
