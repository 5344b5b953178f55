"""A 3x3 convolution with half the products, by Winograd's F(4, 3) along each row.

Six pixels and three taps are each transformed into six values, whose six products give four
outputs. The fractions of the method are left to the end, where they divide exactly, so every bit
is that of the plain sum. Transformed weights are four times the size: each filter's are made in
RAM, and serve a band of tiles. A tile is four rows of four outputs.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.assembly import Cursor, Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place, unravel
from tensorkiln.compiler.kernels.dsp.requantize import Requantizer, requantizer_for
from tensorkiln.compiler.kernels.estimates import along_each_axis, estimated
from tensorkiln.compiler.kernels.movers import BlockMover
from tensorkiln.compiler.kernels.packing import bytes_as_words, word_stream
from tensorkiln.compiler.kernels.patches import Patches
from tensorkiln.compiler.kernels.program import Candidate, Helper, Kernel, schedule_key
from tensorkiln.compiler.kernels.windows import Position, image_tensors
from tensorkiln.machine import Machine

_REACH = range(Thumb2.MAX_OFFSET + 1)
_THIRD = 0xAAAAAAAB  # times 3 is 1, in 32 bits


def winograd(layer: Conv, machine: Machine) -> Iterator[Candidate]:
    window = layer.window
    axes = window.rows, window.columns
    is_fit = all((a.taps, a.stride, a.dilation) == (3, 1, 1) and a.outputs >= 4 for a in axes)
    is_fit &= layer.groups == 1 and window.channels % 4 == 0 and machine.hardware.registers >= 13
    is_fit &= not layer.is_packed
    if not (is_fit and 3 * layer.output_step in _REACH and Requantizer.can_handle(layer)):
        return
    # What is divided is 8 times an output, less twice a sum of inputs that have grown tenfold.
    largest = 8 * np.abs(layer.accumulator_range()) + 2560 * np.abs(layer.matrix).sum(axis=1)
    if largest.max() >= 2**31:
        return
    tiles, steps = window.batch * np.prod([-(-a.outputs // 4) for a in axes]), window.channels // 2
    bands = sorted({int(-(-tiles // -(-tiles // size))) for size in (1, 2, 3, 4, 6, 8, 16)})
    unrolls = [n for n in range(1, 9) if steps % n == 0 and (n > 3 or steps % 4)]
    yield from along_each_axis(
        lambda band, unroll: _Winograd(layer, band, unroll).candidate(machine), bands, unrolls
    )


class _Winograd:
    """In RAM, both operands are [value of the six, pair of channels, row], as 16-bit lanes."""

    def __init__(self, layer: Conv, band: int, unroll: int) -> None:
        self._layer, self._band, self._unroll = layer, band, unroll
        window, self._channels = layer.window, layer.window.channels
        self._grid = window.batch, -(-window.rows.outputs // 4), -(-window.columns.outputs // 4)
        self._tiles = int(np.prod(self._grid))

    def candidate(self, machine: Machine) -> Candidate:
        key = schedule_key("winograd", tiles=self._band, steps=self._unroll)
        return estimated(key, self._kernel, machine, 36 * self._channels * (2 * self._band + 1))

    def _kernel(self) -> Kernel:
        k, layer, size = KernelBuilder(), self._layer, 18 * self._channels
        (source, result), requantizer = image_tensors(k, layer), requantizer_for(layer)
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
        return Patches(replace(layer, window=window, weights=weights), 1, BlockMover())

    def _corner(self, k: KernelBuilder, tile: Expr) -> Position:
        """The last tile of a row or a column steps back, to be whole."""
        (image, *places), window = unravel(tile, self._grid), self._layer.window
        y, x = (
            k.let(name, tirx.min(4 * place, axis.outputs - 4) if axis.outputs % 4 else 4 * place)
            for name, place, axis in zip("yx", places, (window.rows, window.columns), strict=True)
        )
        return Position(image, y, x)

    def _input_transform(self) -> Helper:
        asm, channels = Thumb2(), self._channels
        d0, d1, d2, d3, d4, d5, a, b, c = Thumb2.REGISTERS[2:11]
        pixels, values = Cursor(asm, "r0", _REACH), Cursor(asm, "r1", _REACH)

        def emit_pair(half: int) -> None:
            def store(register: str, index: int) -> None:
                asm(f"str {register}, {values.at(12 * channels * index + 24 * half)}")

            for index, register in enumerate((d0, d1, d2, d3, d4, d5)):
                pixels.load(register, index * channels)
            for register in (d0, d1, d2, d3, d4, d5):
                asm(f"sxtb16 {register}, {register}, ror #{8 * half}")
            _lanes(asm, (c, d4, "-", d2), (d0, d0, "-", d2), *_times_4(d0), (d0, d0, "+", c))
            store(d0, 0)
            _lanes(asm, (a, d1, "+", d2), *_times_4(a), (b, d3, "+", d4), (b, b, "-", a))
            store(b, 1)
            _lanes(asm, (a, d1, "-", d2), *_times_4(a), (b, d4, "-", d3), (b, b, "+", a))
            store(b, 2)
            _lanes(asm, (a, d3, "-", d1), (a, a, "+", a), (b, c, "+", a), (c, c, "-", a))
            store(b, 3)
            store(c, 4)
            _lanes(asm, (a, a, "+", a), (d5, d5, "-", d3), (d5, d5, "-", a))
            store(d5, 5)

        with (
            asm.repeat("lr", 6),
            pixels.advancing(5 * channels),
            values.advancing(4 - 12 * channels),
            asm.repeat("r12", channels // 4),
            pixels.advancing(4),
            values.advancing(48),
        ):
            emit_pair(0)
            emit_pair(1)
        purpose = f"Transforms six rows of six pixels of {channels} channels."
        return asm.routine("inputs", purpose, ["const int8_t *patch", "uint32_t *values"])

    def _filter_transform(self) -> Helper:
        asm, channels = Thumb2(), self._channels
        g0, g1, g2, a, b, *words = Thumb2.REGISTERS[2:10]
        values = Cursor(asm, "r1", _REACH)

        def emit_pair(half: int) -> None:
            def store(register: str, index: int) -> None:
                asm(f"str {register}, {values.at(6 * channels * index + 12 * half)}")

            for register, word in zip((g0, g1, g2), words, strict=True):
                asm(f"sxtb16 {register}, {word}, ror #{8 * half}")
            store(g0, 0)
            store(g2, 5)
            for index in (1, 3):
                _lanes(asm, (a, g0, "+", g2), (b, a, "+", g1), (a, a, "-", g1))
                store(b, index)
                store(a, index + 1)
                if index == 1:
                    _lanes(asm, (g1, g1, "+", g1), *_times_4(g2))

        with (
            asm.repeat("lr", 3),
            values.advancing(4 - 6 * channels),
            asm.repeat("r12", channels // 4),
            values.advancing(24),
        ):
            asm(f"ldm r0!, {{{', '.join(words)}}}")
            emit_pair(0)
            emit_pair(1)
        purpose = f"Transforms three rows of three taps of {channels} channels."
        return asm.routine("filter", purpose, ["const uint32_t *taps", "void *values"])

    def _products(self, requantizer: Requantizer) -> Helper:
        asm, turns = Thumb2(), self._channels // 2 // self._unroll
        taps, rows, sums = ("r2", "r3", "r4"), ("r5", "r6", "r7"), ("r8", "r10", "r11", "r12")
        inputs, filters = Cursor(asm, "r0", _REACH), Cursor(asm, "r1", _REACH)
        asm.push(["r2", "r3"], "output, constants")
        asm.set("lr", 8 * (turns - 1) + 5)
        value = asm.label(6)
        fresh = set(sums) if turns == 1 else set()
        for total in sums if turns > 1 else ():
            asm(f"mov {total}, #0")
        turn = asm.label(turns)
        with inputs.advancing(24 * self._unroll), filters.advancing(12 * self._unroll):
            for step, row in np.ndindex(self._unroll, 6):
                for tap, register in enumerate(taps if row == 0 else ()):
                    filters.load(register, 12 * step + 4 * tap)
                for later, register in enumerate(rows if row % 3 == 0 else (), row):
                    inputs.load(register, 24 * step + 4 * later)
                for tap in range(max(row - 3, 0), min(row + 1, 3)):
                    total, factors = sums[row - tap], f"{rows[row % 3]}, {taps[tap]}"
                    is_first = total in fresh
                    asm(
                        f"smuad {total}, {factors}"
                        if is_first
                        else f"smlad {total}, {factors}, {total}"
                    )
                    fresh.discard(total)
        if turns > 1:
            asm("subs lr, #8", "it counts turns in eights, and values in ones")
            asm(f"bpl {turn}")
        asm(f"push {{{', '.join(sums)}}}")
        asm("adds lr, #7" if turns > 1 else "subs lr, #1")
        asm.add("lr", 8 * (turns - 1))
        asm(f"bpl {value}")
        self._emit_outputs(asm, requantizer)
        return asm.routine(
            "tile",
            f"One filter on four rows of four pixels of {self._channels} channels.",
            [
                "const uint32_t *inputs",
                "const void *filter",
                "int8_t *output",
                "const uint32_t *constants",
            ],
        )

    def _emit_outputs(self, asm: Thumb2, requantizer: Requantizer) -> None:
        """The stack has the four rows' sums for each value, with the last value on top."""
        layer, (row, output, *m) = self._layer, Thumb2.REGISTERS[:8]
        third, *constants = Thumb2.REGISTERS[8:]
        asm(f"ldrd {output}, {row}, [sp, #96]")
        registers = [third, *constants[: requantizer.constants.shape[1]]]
        asm(f"ldm {row}, {{{', '.join(registers)}}}")
        asm(f"str {third}, [sp, #96]", "the bias, as a part of the second value")
        asm.set(third, _THIRD)
        asm(f"mov {row}, sp")
        top = asm.label(4)
        asm(f"ldr {m[0]}, [sp, #96]")
        for index in range(1, 5):
            asm(f"ldr {m[index]}, [{row}, #{16 * (5 - index)}]")
        # With p and q the sum and the difference of values 1 and 2, and r and s of 3 and 4:
        p, q, r, s, y0, y3 = m[1], m[2], m[3], m[4], m[0], m[5]
        for instruction, remark in [
            (f"add {p}, {m[0]}", ""),
            (f"add {p}, {q}", ""),
            (f"sub {q}, {p}, {q}, lsl #1", ""),
            (f"add {r}, {s}", ""),
            (f"sub {s}, {r}, {s}, lsl #1", ""),
            (f"sub {y0}, {r}, {p}, lsl #2", "24 y0 = r - 4 p + 6 times value 0"),
            (f"rsb {y3}, {q}, {s}, lsl #1", "6 y3 = 2 s - q + 6 times value 5"),
            (f"sub {s}, {s}, {q}, lsl #1", "12 y1 = s - 2 q"),
            (f"sub {r}, {r}, {p}", "6 y2 = r - p"),
            *((f"mul {each}, {each}, {third}", "") for each in (y0, s, r, y3)),
            (f"ldr {p}, [{row}, #80]", ""),
            (f"ldr {q}, [{row}], #4", ""),
            (f"add {y0}, {p}, {y0}, asr #1", ""),
            (f"add {y3}, {q}, {y3}, asr #1", ""),
            *((f"asrs {each}, {each}, #{bits}", "") for each, bits in ((y0, 2), (s, 2), (r, 1))),
        ]:
            asm(instruction, remark)
        for pixel, total in enumerate((y0, s, r, y3)):
            requantizer.store(asm, total, constants, f"[{output}, #{pixel * layer.output_step}]")
        asm.add(output, layer.window.columns.outputs * layer.output_step)
        asm(f"add {p}, sp, #16")
        asm(f"cmp {p}, {row}")
        asm(f"bne {top}")
        asm("add sp, #96")


def _lanes(asm: Thumb2, *steps: tuple[str, str, str, str]) -> None:
    for result, a, sign, b in steps:
        asm(f"{'sadd16' if sign == '+' else 'ssub16'} {result}, {a}, {b}")


def _times_4(register: str) -> list[tuple[str, str, str, str]]:
    return [(register, register, "+", register)] * 2
