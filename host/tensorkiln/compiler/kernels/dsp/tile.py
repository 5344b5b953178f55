"""The inner routine of a convolution: every filter applied to a few patches of 16-bit lanes."""

from collections.abc import Iterator

import numpy as np

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.assembly import Cursor, Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.dsp.lanes import lanes_of
from tensorkiln.compiler.kernels.dsp.requantize import Requantizer, can_stack, requantizer_for
from tensorkiln.compiler.kernels.movers import BlockMover
from tensorkiln.compiler.kernels.packing import pack_halves, word_stream
from tensorkiln.compiler.kernels.patches import Patches
from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.tiling import Tile, split_loop
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

_PATCHES, _STREAM, *_FREE = Thumb2.REGISTERS
_UNROLL = 176
_REACH = range(Thumb2.MAX_OFFSET + 1)


def tiles(layer: Conv, machine: Machine) -> Iterator[Tile]:
    if not Requantizer.can_handle(layer, may_widen=True):
        return
    stacked = bool(layer.weights.min() > -128) and not layer.is_packed and can_stack(layer)
    forms: list[Patches] = [lanes_of(layer, pixels) for pixels in (1, 2, 3)]
    if layer.weights[0].size >= 4:
        forms.append(Patches(layer, 1, BlockMover()))
    requantizer = requantizer_for(
        layer, np.arange(layer.filters) % layer.group_filters % 2 * stacked
    )
    for patches in forms:
        for pairs in range(1, min((layer.group_filters + 1) // 2, 3) + 1):
            spare = max(patches.pixels + pairs + (not stacked) + 1, 5)
            reach = (patches.pixels - 1) * layer.output_step + 2 * pairs
            in_reach = reach * np.dtype(layer.output.dtype).itemsize <= Thumb2.MAX_OFFSET
            free = min(len(_FREE), machine.hardware.registers - 2)
            if 2 * patches.pixels * pairs + spare <= free and in_reach:
                yield _SmladTile(patches, pairs, stacked, requantizer)


class _SmladTile(Tile):
    """Holds the sums of the tile's pixels and of `pairs` pairs of filters in registers.

    A word of weights has two taps of both filters of a pair. SXTB16 extracts the first filter's.
    When `stacked`, the second's need no extracting: SMLAD on the word as it is sums first +
    256 * second, from which the second filter's sum follows as long as it fits 24 bits.

    Patches that are not widened yet are widened in the loop, which costs time and saves RAM.
    """

    shares = (1, 0.75, 0.5, 0.375, 0.25, 2)

    def __init__(
        self, patches: Patches, pairs: int, stacked: bool, requantizer: Requantizer
    ) -> None:
        super().__init__(patches, 2 * pairs, _UNROLL * (2 if patches.pixels == 1 else 1))
        self._requantizer, self._stacked = requantizer, stacked
        self._widens = type(patches) is Patches
        self._itemsize = np.dtype(self.layer.output.dtype).itemsize
        # A lone patch is loaded for two steps at once.
        self._unit = 2 if patches.pixels == 1 else 1
        self.key = "smlad-bytes" if self._widens else "smlad"
        self.method = "SMLAD on bytes" if self._widens else "SMLAD"
        self._steps = 2 * -(-patches.length // 4) if self._widens else -(-patches.length // 2)

    def blocks_in(self, filters: int) -> float:
        """The last block has only the pairs that it needs."""
        return (filters + filters % 2) / self.block

    def _has_counter(self, pairs: int) -> bool:
        operands = self.pixels * self._unit + pairs + (not self._stacked)
        return 2 * self.pixels * pairs + operands < len(_FREE)

    def emit(
        self, k: KernelBuilder, patches: Place, weights: Place, output: Place, group: Expr
    ) -> None:
        span = (self.pixels - 1) * self.layer.output_step + self.layer.group_filters
        k.call(self._routine(), patches.pointer(), weights.pointer(), output.pointer(span))

    def _split(self, pairs: int, unroll: int) -> tuple[int, int, int]:
        """In units of the steps that one load of the patches serves."""
        looped = self.patches.length // 4 if self._widens else self._steps // self._unit
        most = unroll // self._unit // self._step_length(pairs)
        return split_loop(looped, min(most, _REACH.stop // (4 * max(self.pixels, 2 * pairs)) // 3))

    def _step_length(self, pairs: int) -> int:
        loads, unpacking = self.pixels + pairs, self._widens + pairs * (2 - self._stacked)
        return loads + unpacking + 2 * self.pixels * pairs

    def _lanes(self) -> Array:
        """[block, filter, step, lane]"""
        weights = self.weights().astype(np.int64)
        zeros = np.zeros((*weights.shape[:2], 2 * self._steps - self.patches.length), np.int64)
        if not self._widens:
            return np.concatenate([weights, zeros], axis=2).reshape(*weights.shape[:2], -1, 2)
        whole = self.patches.length // 4 * 4  # the last word steps back, over what has been used
        weights = np.concatenate([weights[..., :whole], zeros, weights[..., whole:]], axis=2)
        words = weights.reshape(*weights.shape[:2], -1, 2, 2)
        return words.swapaxes(3, 4).reshape(*weights.shape[:2], -1, 2)

    def packed(self) -> Array:
        """[group, word]: biases, weights and multipliers in the order of use."""
        lanes, bias = self._lanes(), self.blocked(self._requantizer.early_bias)
        constants = self.blocked(self._requantizer.words)
        first, second = lanes[:, 0::2], lanes[:, 1::2]
        halves = 256 * second + (first if self._stacked else first & 0xFF)
        words = pack_halves(halves[..., 0], halves[..., 1]).swapaxes(1, 2)

        if self._stacked:
            bias = bias.astype(np.int64)
            bias[:, 1::2] = bias[:, 0::2] + 256 * bias[:, 1::2]

        def part(blocks: Array, filters: int) -> Array:
            pairs = (filters + 1) // 2
            parts = bias[blocks, : 2 * pairs], words[blocks, :, :pairs], constants[blocks, :filters]
            return word_stream(*parts).reshape(self.layer.parts, -1)

        whole, rest = divmod(self.layer.group_filters, self.block)
        numbers = np.arange(len(lanes)).reshape(-1, self.blocks)
        parts = [(numbers[:, :whole].ravel(), self.block), (numbers[:, whole:].ravel(), rest)]
        return np.concatenate([part(*pair) for pair in parts if pair[0].size], axis=1)

    def _routine(self) -> Helper:
        asm, filters = Thumb2(), self.layer.group_filters
        blocks, rest = divmod(filters, self.block)
        asm.add("r3", blocks * self.block * self._itemsize, "r2")
        asm.push(["r0", "r2", "r3", "r4"], "patches, output, where whole blocks end, a spare")
        if blocks:
            self._emit_blocks(asm, self.block, blocks, is_repeated=blocks > 1 or rest > 0)
        if rest:
            self._emit_blocks(asm, rest, 1, is_repeated=False)
        return asm.routine(
            "tile",
            f"{filters} filters over {self.pixels} patch(es) of {self.patches.length} elements.",
            [
                "const void *patches",
                "const uint32_t *weights",
                f"{self.layer.output.dtype}_t *output",
            ],
        )

    def _emit_blocks(self, asm: Thumb2, filters: int, blocks: int, is_repeated: bool) -> None:
        pixels, pairs, unit = self.pixels, (filters + 1) // 2, self._unit
        spare = _FREE[: len(_FREE) - 2 * pixels * pairs]
        sums = np.reshape(_FREE[len(spare) :], (2 * pairs, pixels)).tolist()
        head, turns, unroll = self._split(pairs, self.unroll)
        top, stream = asm.label(blocks), Cursor(asm, _STREAM, _REACH)
        asm(f"ldr {_PATCHES}, [sp]", f"{filters} filter(s)")
        for totals in sums:
            asm(f"ldr {totals[-1]}, {stream.next_word()}", "a bias waits in its filter's last sum")
        patches = Cursor(asm, _PATCHES, _REACH)

        def emit_steps(start: int, stop: int, moves: bool = False) -> None:
            for step in range(start, stop):
                self._emit_step(
                    asm, sums, spare, step, patches, stream, moves and step >= stop - unit
                )

        emit_steps(0, head * unit, moves=turns > 0)
        if turns:
            end = patches.position + 4 * pixels * unroll * turns * (unit // (1 + self._widens))
            with (
                asm.repeat(spare[-1], turns)
                if self._has_counter(pairs)
                else patches.until(end - patches.position, turns, spare[0], "[sp, #12]")
            ):
                emit_steps(head * unit, (head + unroll) * unit, moves=True)
            patches.position = end
        emit_steps((head + turns * unroll) * unit, self._steps)
        output = spare[4]
        self._emit_results(asm, sums, filters, spare, stream)
        if is_repeated:
            stream.move(stream.read)
            asm(f"adds {output}, #{self.block * self._itemsize}")
            asm(f"str {output}, [sp, #4]")
            asm(f"cmp {output}, {_PATCHES}")
            asm(f"bne {top}")

    def _emit_step(
        self,
        asm: Thumb2,
        sums: list[list[str]],
        spare: list[str],
        step: int,
        patches: Cursor,
        stream: Cursor,
        moves: bool,
    ) -> None:
        """If it `moves`, its last loads leave both pointers where they read."""
        pixels, pairs = self.pixels, len(sums) // 2
        held, words = spare[: pixels * self._unit], spare[pixels * self._unit :][:pairs]
        codes, last = held[step % self._unit * pixels :][:pixels], step + self._unit > self._steps
        offsets = [4 * (step * pixels + index) for index in range(pixels if last else len(held))]
        if self._widens:
            offsets = [min(2 * step, self.patches.length - 4)]
        # Loads stay together, because all but the first of a run take a single cycle.
        for word in words:
            stream.load(word, stream.read, moves and word == words[-1])
            stream.read += 4
        if step % self._unit == 0:
            for code, offset in zip(held, offsets, strict=False):
                patches.load(code, offset, moves and offset == offsets[-1])
            if self._widens:
                asm(f"sxtb16 {held[1]}, {held[0]}, ror #8")
                asm(f"sxtb16 {held[0]}, {held[0]}")
        for pair, word in enumerate(words):
            first, second = sums[2 * pair : 2 * pair + 2]
            upper = word if self._stacked else spare[len(held) + pairs]
            if not self._stacked:
                asm(f"sxtb16 {upper}, {word}, ror #8")
            for totals, weights in ((second, upper), (first, word)):
                if totals is first:
                    asm(f"sxtb16 {word}, {word}")
                for total, code in zip(totals, codes, strict=True):
                    asm(f"smlad {total}, {code}, {weights}, {total if step else totals[-1]}")

    def _emit_results(
        self, asm: Thumb2, sums: list[list[str]], filters: int, spare: list[str], stream: Cursor
    ) -> None:
        output = spare[4]
        for index in range(1, filters, 2) if self._stacked else ():
            for part, whole in zip(sums[index - 1], sums[index], strict=True):
                asm(f"sub {whole}, {whole}, {part}")
        asm(f"ldr {output}, [sp, #4]", "requantize")
        asm(f"ldr {_PATCHES}, [sp, #8]")
        for index, totals in enumerate(sums[:filters]):
            self._requantizer.load(asm, stream, spare, is_first=index == 0)
            for pixel, total in enumerate(totals):
                place = f"[{output}, #{(pixel * self.layer.output_step + index) * self._itemsize}]"
                self._requantizer.store(asm, total, spare, place, self._stacked and index % 2 == 1)
