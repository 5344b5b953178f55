"""A 3x3 convolution with half the products, by Winograd's F(4, 3) along each row.

Six pixels and three taps are each transformed into six values, whose six products give four
outputs. The fractions of the method are left to the end, where they divide exactly, so every bit
is that of the plain sum. Transformed weights are four times the size: each filter's are made in
RAM, and serve a band of tiles. A tile is four rows of four outputs.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.dsp.requantize import Requantizer, requantizer_for
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place, unravel
from tensorkiln.compiler.kernels.loops.copiers import BlockCopier
from tensorkiln.compiler.kernels.loops.patches import Patches
from tensorkiln.compiler.kernels.loops.windows import Position
from tensorkiln.compiler.kernels.program import Candidate, Helper, Kernel, schedule_key
from tensorkiln.compiler.kernels.routines import Address, Cursor, Register, Routine
from tensorkiln.compiler.kernels.routines.instruction_sets.thumb import DSP
from tensorkiln.compiler.kernels.selection.estimates import along_each_axis, estimated
from tensorkiln.compiler.kernels.weights.packing import bytes_as_words, word_stream
from tensorkiln.machine import Machine

_THIRD = 0xAAAAAAAB  # times 3 is 1, in 32 bits


def winograd(layer: Conv, machine: Machine) -> Iterator[Candidate]:
    window = layer.window
    axes = window.rows, window.columns
    is_fit = all((a.taps, a.stride, a.dilation) == (3, 1, 1) and a.outputs >= 4 for a in axes)
    is_fit &= layer.groups == 1 and window.channels % 4 == 0 and machine.hardware.registers >= 13
    is_fit &= not layer.is_packed
    if not (is_fit and 3 * layer.output_step in DSP.reach and Requantizer.can_handle(layer)):
        return
    # What is divided is 8 times an output, less twice a sum of inputs that have grown tenfold.
    largest = 8 * np.abs(layer.accumulator_range()) + 2560 * np.abs(layer.matrix).sum(axis=1)
    if largest.max() >= 2**31:
        return
    tiles, steps = window.batch * np.prod([-(-a.outputs // 4) for a in axes]), window.channels // 2
    bands = sorted({int(-(-tiles // -(-tiles // size))) for size in (1, 2, 3, 4, 6, 8, 16)})
    unrolls = [n for n in range(1, 9) if steps % n == 0 and (n > 3 or steps % 4)]
    yield from along_each_axis(
        lambda band, unroll: _Winograd(layer, band, unroll, machine).candidate(), bands, unrolls
    )


class _Winograd:
    """In RAM, both operands are [value of the six, pair of channels, row], as 16-bit lanes."""

    def __init__(self, layer: Conv, band: int, unroll: int, machine: Machine) -> None:
        self._layer, self._band, self._unroll, self._machine = layer, band, unroll, machine
        window, self._channels = layer.window, layer.window.channels
        self._grid = window.batch, -(-window.rows.outputs // 4), -(-window.columns.outputs // 4)
        self._tiles = int(np.prod(self._grid))

    def candidate(self) -> Candidate:
        key = schedule_key("winograd", tiles=self._band, steps=self._unroll)
        return estimated(
            key, self._kernel, self._machine, 36 * self._channels * (2 * self._band + 1)
        )

    def _kernel(self) -> Kernel:
        k, layer, size = KernelBuilder(), self._layer, 18 * self._channels
        (source, result), requantizer = k.tensors(layer), requantizer_for(layer)
        taps = layer.weights.reshape(layer.filters, 3, 3, -1, 4).swapaxes(2, 3)
        stream = word_stream(bytes_as_words(taps), -6 * layer.folded_bias, requantizer.constants)
        weights = Place(k.constant("weights", stream))
        inputs = Place(k.scratch("inputs", "uint32", self._band * size))
        with k.loop("band", -(-self._tiles // self._band)) as band:
            first, count = band * self._band, self._band
            if self._tiles % self._band:
                count = k.let("count", tirx.min(self._tiles - first, self._band))
            with k.loop("tile", count) as tile:
                patch = self._patches().gather_at(k, source, self._corner(k, first + tile))
                k.call(self._input_transform(), patch.pointer(), (inputs + tile * size).pointer())
            with k.loop("member", layer.filters) as member:
                own, filters = weights + member * stream.shape[1], patch  # which is free by now
                k.call(self._filter_transform(), own.pointer(), filters.pointer())
                with k.loop("tile", count) as tile:
                    at, (_, height, width, _) = (
                        self._corner(k, first + tile),
                        layer.window.result_shape(0),
                    )
                    pixel = (at.image * height + at.y) * width + at.x
                    output = result + pixel * layer.output_step + member
                    k.call(
                        self._products(requantizer),
                        (inputs + tile * size).pointer(),
                        filters.pointer(),
                        output.pointer((3 * width + 3) * layer.output_step + 1),
                        (own + size // 8).pointer(),
                    )
        return k.finish("conv", f"Winograd, {self._band} tile(s) at a time", layer.multiply_adds)

    def _patches(self) -> Patches:
        """Of the six by six pixels under a tile."""
        layer, window = self._layer, self._layer.window
        rows, columns = (
            replace(axis, taps=6, outputs=axis.outputs - 3)
            for axis in (window.rows, window.columns)
        )
        weights = np.zeros((1, 6, 6, self._channels), np.int8)
        window = replace(window, rows=rows, columns=columns)
        return Patches(replace(layer, window=window, weights=weights), 1, BlockCopier())

    def _corner(self, k: KernelBuilder, tile: Expr) -> Position:
        """The last tile of a row or a column steps back, to be whole."""
        (image, *places), window = unravel(tile, self._grid), self._layer.window
        y, x = (
            k.let(name, tirx.min(4 * place, axis.outputs - 4) if axis.outputs % 4 else 4 * place)
            for name, place, axis in zip("yx", places, (window.rows, window.columns), strict=True)
        )
        return Position(image, y, x)

    def _input_transform(self) -> Helper:
        r = Routine(DSP, self._machine, ["const int8_t *patch", "uint32_t *values"])
        (pixels, values), channels = (Cursor(r, each) for each in r.arguments), self._channels
        add, subtract = partial(r, "sadd16"), partial(r, "ssub16")

        def emit_pair(half: int) -> None:
            def store(index: int, value: Register) -> None:
                r("str", value, values.at(12 * channels * index + 24 * half))

            words = [pixels.load(index * channels) for index in range(6)]
            d0, d1, d2, d3, d4, d5 = (r("sxtb16 ror" if half else "sxtb16", each) for each in words)
            even = subtract(d4, d2)
            store(0, add(_times_4(r, subtract(d0, d2)), even))
            store(1, subtract(add(d3, d4), _times_4(r, add(d1, d2))))
            store(2, add(subtract(d4, d3), _times_4(r, subtract(d1, d2))))
            odd = subtract(d3, d1)
            odd = add(odd, odd)
            store(3, add(even, odd))
            store(4, subtract(even, odd))
            store(5, subtract(subtract(d5, d3), add(odd, odd)))

        with (
            r.repeat(6),
            pixels.advancing(5 * channels),
            values.advancing(4 - 12 * channels),
            r.repeat(channels // 4),
            pixels.advancing(4),
            values.advancing(48),
        ):
            emit_pair(0)
            emit_pair(1)
        return r.finish("inputs", f"Transforms six rows of six pixels of {channels} channels.")

    def _filter_transform(self) -> Helper:
        r = Routine(DSP, self._machine, ["const uint32_t *weights", "void *values"])
        values, channels = Cursor(r, r.arguments[1]), self._channels

        def emit_pair(half: int) -> None:
            def store(index: int, value: Register) -> None:
                r("str", value, values.at(6 * channels * index + 12 * half))

            g0, g1, g2 = (r("sxtb16 ror" if half else "sxtb16", each) for each in words)
            store(0, g0)
            store(5, g2)
            for index in (1, 3):
                ends = r("sadd16", g0, g2)
                store(index, r("sadd16", ends, g1))
                store(index + 1, r("ssub16", ends, g1))
                if index == 1:
                    g1, g2 = r("sadd16", g1, g1), _times_4(r, g2)

        with (
            r.repeat(3),
            values.advancing(4 - 6 * channels),
            r.repeat(channels // 4),
            values.advancing(24),
        ):
            words = r("ldm", Address(r.arguments[0], 12, "after"), to=r.group("r", 3))
            emit_pair(0)
            emit_pair(1)
        return r.finish("filter", f"Transforms three rows of three taps of {channels} channels.")

    def _products(self, requantizer: Requantizer) -> Helper:
        parameters = (
            "const uint32_t *inputs, const void *filter, int8_t *output, const void *weights"
        )
        r = Routine(DSP, self._machine, parameters.split(", "))
        turns = self._channels // 2 // self._unroll
        inputs, filters = (Cursor(r, each) for each in r.arguments[:2])
        values = r.array(6 * 4)  # the four rows' sums for each
        to = r.plus(values.base, values.offset)
        with r.repeat(6, pointer=to, stride=16):
            sums = r.group("r", 4)
            started = [r("movw", 0, to=total) for total in sums] if turns > 1 else []
            with (
                r.repeat(turns),
                inputs.advancing(24 * self._unroll),
                filters.advancing(12 * self._unroll),
            ):
                for step, half in np.ndindex(self._unroll, 2):
                    if not half:
                        taps = [filters.load(12 * step + 4 * tap) for tap in range(3)]
                    rows = {
                        row: inputs.load(24 * step + 4 * row)
                        for row in range(3 * half, 3 * half + 3)
                    }
                    for row, tap in itertools.product(rows, range(3)):
                        if row - tap not in range(4):
                            continue
                        if (total := sums[row - tap]) in started:
                            r("smlad", rows[row], taps[tap], total, to=total)
                        else:
                            started.append(r("smuad", rows[row], taps[tap], to=total))
            r("stm", sums, Address(to, 16, "after"))
        self._emit_outputs(r, values, requantizer)
        return r.finish(
            "tile", f"One filter on four rows of four pixels of {self._channels} channels."
        )

    def _emit_outputs(self, r: Routine, values: Address, requantizer: Requantizer) -> None:
        layer, output, stream = self._layer, r.arguments[2], Cursor(r, r.arguments[3])
        bias, *constants = [stream.next_word() for _ in range(1 + requantizer.constants.shape[1])]
        third, row = r.constant(_THIRD), r.plus(values.base, values.offset)
        with r.repeat(4, pointer=row, stride=4):
            m1, m2, m3, m4 = (r("ldr", Address(row, 16 * index)) for index in range(1, 5))
            sum12 = r("add", r("add", m1, bias), m2)  # the bias is a part of value 1
            difference12, sum34 = r("sub lsl", sum12, m2, 1), r("add", m3, m4)
            difference34 = r("sub lsl", sum34, m4, 1)
            thrice = [
                r("sub lsl", sum34, sum12, 2),  # 24 y0, less 6 times value 0
                r("rsb lsl", difference12, difference34, 1),  # 6 y3, less 6 times value 5
                r("sub lsl", difference34, difference12, 1),  # 12 y1
                r("sub", sum34, sum12),  # 6 y2
            ]
            y0, y3, y1, y2 = (r("mul", each, third) for each in thrice)
            m5, m0 = r("ldr", Address(row, 80)), r("ldr", Address(row, 4, "after"))
            y0, y3 = r("add asr", m0, y0, 1), r("add asr", m5, y3, 1)
            results = r("asr #", y0, 2), r("asr #", y1, 2), r("asr #", y2, 1), y3
            for pixel, total in enumerate(results):
                requantizer.store(r, total, constants, Address(output, pixel * layer.output_step))
            r.advance(output, layer.window.columns.outputs * layer.output_step)


def _times_4(r: Routine, lanes: Register) -> Register:
    twice = r("sadd16", lanes, lanes)
    result: Register = r("sadd16", twice, twice)
    return result
