"""Depthwise convolution, one channel at a time: neighbouring pixels share the bytes they load.

A channel's weights are read from flash once for a whole band, and wait on the stack.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.assembly import Cursor, Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.dsp.requantize import OneShift, Requantizer, requantizer_for
from tensorkiln.compiler.kernels.estimates import along_each_axis
from tensorkiln.compiler.kernels.movers import BlockMover
from tensorkiln.compiler.kernels.packing import pack_halves
from tensorkiln.compiler.kernels.program import Candidate, Helper, schedule_key
from tensorkiln.compiler.kernels.rows import Lines, Row, by_rows
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

_INPUT, _OUTPUT, *_FREE = Thumb2.REGISTERS
_REACH = range(-255, Thumb2.MAX_OFFSET + 1)
_MOST_TAPS, _MOST_PIXELS = 64, 7

Operand = tuple[int, ...]  # the offset of a byte, or those of two that share a register


def channelwise(layer: Conv, machine: Machine) -> Iterator[Candidate]:
    window = layer.window.upright()
    is_fit = layer.is_depthwise and window.taps <= _MOST_TAPS and machine.hardware.registers >= 13
    if not (is_fit and Requantizer.can_handle(layer)):
        return
    height, width = window.rows.outputs, window.columns.outputs
    requantizer = requantizer_for(layer, scaled=None)
    sizes = (1, 2, 3, 4, 6, 8) if width > 1 else (1, 4, 5, 6, 12, 18, 24, 30)
    bands = sorted({-(-height // -(-height // size)) for size in sizes})

    def candidate(band: int, most: int) -> Candidate:
        lines, pixels = Lines(layer, BlockMover(), band), min(most, width if width > 1 else band)
        return by_rows(
            layer,
            lines,
            _Routine(layer, lines.row, pixels, requantizer).emit,
            schedule_key("smlad-channel", pixels=pixels, rows=band),
            f"SMLAD, {pixels} pixel(s) of a channel, {band} row(s) at a time",
            machine,
        )

    yield from along_each_axis(candidate, bands, range(3, _MOST_PIXELS + 1))


class _Routine:
    """A tile is a few pixels along a row, or down the column of a signal.

    Taps of two rows of the window go into one SMLAD, and those of an odd row into SMLABB.
    """

    def __init__(self, layer: Conv, row: Row, pixels: int, requantizer: Requantizer) -> None:
        self._layer, self._row, self._pixels = layer, row, pixels
        self._requantizer, self._is_gained = requantizer, isinstance(requantizer, OneShift)
        is_signal = row.pixels == 1
        self._rows, self._length = (1, row.band) if is_signal else (row.band, row.pixels)
        self._step = row.band_step if is_signal else row.step
        count, width = len(row.taps), row.width
        paired = 0 if is_signal else count // (2 * width) * 2 * width
        self._pairs = [(t, t + width) for t in range(paired) if t // width % 2 == 0]
        self._singles = [tuple(range(t, min(t + 2, count))) for t in range(paired, count, 2)]
        # Where one tile is the whole row, the taps in the padding beside it go into its biases.
        columns, is_whole = layer.window.upright().columns, not is_signal and pixels == row.pixels
        places = np.add.outer(
            np.arange(pixels) * columns.stride, np.arange(width) * columns.dilation
        )
        is_inside = (places >= columns.padding) & (places < columns.padding + columns.size)
        is_skippable = is_whole and bool(is_inside.any(axis=1).all())
        self._is_read = np.tile(is_inside | (not is_skippable), count // width)  # [pixel, tap]
        self._kinds = list(dict.fromkeys(map(tuple, self._is_read.tolist())))

    def emit(self, k: KernelBuilder, row: Row, windows: Place, output: Place) -> None:
        weights = Place(k.constant("weights", self._stream()))
        span = self._layer.span(row.band * row.pixels)
        k.call(self._routine(), windows.pointer(), output.pointer(span), weights.pointer())

    @cached_property
    def _word_count(self) -> int:
        groups = self._kinds, self._pairs, self._singles, self._requantizer.constants[0]
        return sum(map(len, groups))

    def _stream(self) -> Array:
        """[channel, word]: biases, weights, and the constants for the results."""
        layer = self._layer
        bits = self._requantizer.gain_bits
        weights, bias = layer.matrix << bits[:, None], layer.bias << bits
        words = [
            *(bias - layer.input_zero_point * (weights @ kind) for kind in self._kinds),
            *(
                pack_halves(weights[:, t[0]], weights[:, t[-1]])
                for t in self._pairs + self._singles
            ),
            *self._requantizer.constants.T,
        ]
        return np.stack(words, axis=1).astype(np.uint32)

    def _routine(self) -> Helper:
        asm, layer, row, words = Thumb2(), self._layer, self._row, self._word_count
        tiles, rest = divmod(self._length, self._pixels)
        row_size = self._length * layer.output_step
        # Above the channel's words: where a row's tiles end, the band and the weights.
        row_end, band_end, stream, stream_end = (f"[sp, #{4 * (words + i)}]" for i in range(4))
        asm.reserve(4 * (words + 4))
        asm.add("r3", 4 * words * layer.filters, "r2")
        asm(f"str r3, {stream_end}")
        channel = asm.label(layer.filters)
        for start in range(0, words, len(_FREE) - 2):
            registers = _FREE[2:][: words - start]
            asm(f"ldm r2!, {{{', '.join(registers)}}}")
            for index, register in enumerate(registers, start):
                asm(f"str {register}, [sp, #{4 * index}]")
        asm(f"str r2, {stream}")

        def mark(slot: str, turns: int, step: int) -> str:
            asm.add("r2", turns * step, _OUTPUT)
            asm(f"str r2, {slot}")
            return asm.label(turns)

        def repeat_until(slot: str, label: str) -> None:
            asm(f"ldr r2, {slot}")
            asm(f"cmp r2, {_OUTPUT}")
            asm(f"bne {label}")

        line = mark(band_end, self._rows, row_size) if self._rows > 1 else ""
        tile = mark(row_end, tiles, self._pixels * layer.output_step) if tiles > 1 else ""
        done = 0  # pixels by which the pointers have moved along the row
        if tile:
            self._emit_tile(asm, self._pixels, self._pixels * self._step, self._pixels)
            repeat_until(row_end, tile)
            done = tiles * self._pixels
        elif rest:
            self._emit_tile(asm, self._pixels, self._pixels * self._step, self._pixels)
            done = self._pixels
        last = self._length - done
        self._emit_tile(asm, last, row.band_step - done * self._step, last)
        if line:
            repeat_until(band_end, line)
        asm(f"ldr r2, {stream}")
        asm(f"ldr r3, {stream_end}")
        asm.add(_INPUT, 1 - self._rows * row.band_step)
        asm.add(_OUTPUT, 1 - self._rows * row_size)
        asm("cmp r2, r3")
        asm(f"bne {channel}")
        return asm.routine(
            "band",
            f"{row.band} row(s) of {row.pixels} window(s), on {layer.filters} channels.",
            ["const int8_t *windows", "int8_t *output", "const uint32_t *weights"],
        )

    def _emit_tile(self, asm: Thumb2, pixels: int, advance: int = 0, written: int = 0) -> None:
        """Afterwards the input has moved on by `advance`, and the output by `written` pixels."""
        spare, sums = _FREE[: len(_FREE) - pixels], _FREE[len(_FREE) - pixels :]
        inputs, outputs = Cursor(asm, _INPUT, _REACH), Cursor(asm, _OUTPUT, _REACH)
        if pixels:
            self._emit_sums(asm, sums, spare, inputs)
            first = self._word_count - self._requantizer.constants.shape[1]
            for register, word in zip(spare, range(first, self._word_count), strict=False):
                asm(f"ldr {register}, [sp, #{4 * word}]")
        for pixel, total in enumerate(sums):
            place = outputs.at(pixel * self._layer.output_step)
            self._requantizer.store(asm, total, spare, place, self._is_gained)
        inputs.move(advance)
        outputs.move(written * self._layer.output_step)

    def _emit_sums(self, asm: Thumb2, sums: list[str], spare: list[str], inputs: Cursor) -> None:
        kinds = [self._kinds.index(tuple(each)) for each in self._is_read[: len(sums)].tolist()]
        # A bias waits in the last sum that starts from it.
        holders = dict(zip(kinds, sums, strict=True))
        for kind, total in holders.items():
            asm(f"ldr {total}, [sp, #{4 * kind}]")
        starts = {total: holders[kind] for kind, total in zip(kinds, sums, strict=True)}
        word = len(self._kinds)
        for group in self._groups(len(spare) - 2):
            weights, temporaries = spare[: len(group)], spare[len(group) :]
            for register in weights:
                asm(f"ldr {register}, [sp, #{4 * word}]")
                word += 1
            uses = self._uses(group, weights, sums)
            operands = sorted(uses)
            size = len(temporaries) // len(operands[0]) if operands else 1
            for start in range(0, len(operands), size):
                batch, free = operands[start : start + size], iter(temporaries)
                held = [[next(free) for _ in operand] for operand in batch]
                for offset, register in zip(itertools.chain(*batch), temporaries, strict=False):
                    asm(f"ldrsb {register}, {inputs.at(offset)}")
                for operand, (value, *upper) in zip(batch, held, strict=True):
                    if upper:
                        asm(f"pkhbt {value}, {value}, {upper[0]}, lsl #16")
                    for instruction, total, weight in uses[operand]:
                        for other in [t for t in starts if starts[t] == total != t]:
                            asm(f"mov {other}, {starts.pop(other)}")
                        asm(f"{instruction} {total}, {value}, {weight}, {starts.pop(total, total)}")

    def _groups(self, most: int) -> Iterator[Sequence[tuple[int, ...]]]:
        """The words of weights that are in registers together."""
        width = self._row.width
        rows: list[Sequence[tuple[int, ...]]] = [
            self._pairs[start : start + width] for start in range(0, len(self._pairs), width)
        ]
        for words in filter(None, [*rows, self._singles]):
            size = -(-len(words) // -(-len(words) // most))
            yield from (words[start : start + size] for start in range(0, len(words), size))

    def _uses(
        self, group: Sequence[tuple[int, ...]], weights: list[str], sums: list[str]
    ) -> dict[Operand, list[tuple[str, str, str]]]:
        """For each operand: an instruction, a sum and a weight for each product that it is in."""
        uses, taps = defaultdict(list), self._row.taps
        for (pixel, total), (word, weight) in itertools.product(
            enumerate(sums), zip(group, weights, strict=True)
        ):
            offsets = tuple(pixel * self._step + taps[tap] for tap in word)
            if word in self._pairs:
                if self._is_read[pixel, word[0]]:
                    uses[offsets].append(("smlad", total, weight))
                continue
            for tap, offset, half in zip(word, offsets, "bt", strict=False):
                if self._is_read[pixel, tap]:
                    uses[offset,].append((f"smlab{half}", total, weight))
        return uses
