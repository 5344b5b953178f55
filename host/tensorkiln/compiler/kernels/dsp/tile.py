"""The inner routine of a convolution: every filter applied to a few patches of 16-bit lanes."""

from collections.abc import Iterator

import numpy as np

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.layers import Conv
from tensorkiln.compiler.kernels.assembly import Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.dsp.requantize import Requantizer
from tensorkiln.compiler.kernels.movers import BlockMover
from tensorkiln.compiler.kernels.packing import pack_halves, word_stream
from tensorkiln.compiler.kernels.patches import Patches, Widened
from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.tiling import Tile, split_loop
from tensorkiln.hardware import Hardware
from tensorkiln.tensors import Array

_PATCHES, _STREAM, *_FREE = Thumb2.REGISTERS
_UNROLL = 176  # near 700 bytes, which small caches still hold

_WIDEN = Helper(
    "widen",
    """\
/* Elements 0 and 2 as the halves of one word, and 1 and 3 as those of another. */
$inline void $self(const int8_t *from, uint32_t *even, uint32_t *odd) {
    uint32_t word;
    __builtin_memcpy(&word, from, 4);
    __asm__("sxtb16 %0, %1" : "=r"(*even) : "r"(word));
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(*odd) : "r"(word));
}""",
)

_PAIR = Helper(
    "pair",
    """\
$inline uint32_t $self(int32_t low, int32_t high) {
    return ((uint32_t)low & 0xffffu) | (uint32_t)high << 16;
}""",
)


class _Halves(Widened):
    unit = (0, 2, 1, 3)

    def widen(self, k: KernelBuilder, source: Place, words: list[Place]) -> None:
        k.call(_WIDEN, source.pointer(), *(word.pointer() for word in words))

    def pair(self, k: KernelBuilder, low: Expr, high: Expr) -> Expr:
        return k.value_of(_PAIR, low, high, dtype="uint32")


def tiles(layer: Conv, hardware: Hardware) -> Iterator[Tile]:
    if not Requantizer.can_handle(layer):
        return
    magnitudes = np.abs(layer.matrix)
    stacked = bool(np.all(magnitudes < 128) and np.all(magnitudes.sum(axis=1) * 128 < 2**23))
    forms: list[Patches] = [_Halves(layer, pixels, BlockMover()) for pixels in (1, 2, 3)]
    if layer.weights[0].size >= 4:
        forms.append(Patches(layer, 1, BlockMover()))
    for patches in forms:
        for pairs in range(1, min((layer.group_filters + 1) // 2, 3) + 1):
            spare = max(patches.pixels + pairs + (not stacked) + 1, 5)
            in_reach = (patches.pixels - 1) * layer.output_step + 2 * pairs <= Thumb2.MAX_OFFSET
            free = min(len(_FREE), hardware.registers - 2)
            if 2 * patches.pixels * pairs + spare <= free and in_reach:
                yield _SmladTile(layer, patches, pairs, stacked)


class _SmladTile(Tile):
    """Holds the sums of the tile's pixels and of `pairs` pairs of filters in registers.

    A word of weights has two taps of both filters of a pair. SXTB16 extracts the first filter's.
    When `stacked`, the second's need no extracting: SMLAD on the word as it is sums first +
    256 * second, from which the second filter's sum follows as long as it fits 24 bits.

    Patches that are not widened yet are widened in the loop, which costs time and saves RAM.
    """

    def __init__(self, layer: Conv, patches: Patches, pairs: int, stacked: bool) -> None:
        super().__init__(patches, 2 * pairs, _UNROLL)
        self._layer, self._stacked, self._widens = layer, stacked, type(patches) is Patches
        self.key = "smlad-bytes" if self._widens else "smlad"
        self.method = "SMLAD on bytes" if self._widens else "SMLAD"
        self._steps = 2 * -(-patches.length // 4) if self._widens else -(-patches.length // 2)

    def block_cycles(self, hardware: Hardware) -> float:
        return (self._steps * (1 + self._step_length(self.block // 2))) + self.block * (
            3 + 6 * self.pixels
        )

    def emit(self, k: KernelBuilder, patches: Place, output: Place, group: Expr) -> None:
        layer, requantizer = self._layer, Requantizer(self._layer)
        stream = self._stream(requantizer)
        k.call(
            self._routine(requantizer),
            patches.pointer(),
            Place(k.constant("weights", stream), group * stream.shape[1]).pointer(),
            output.pointer((self.pixels - 1) * layer.output_step + layer.group_filters),
        )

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

    def _stream(self, requantizer: Requantizer) -> Array:
        """[group, word]: biases, weights and multipliers in the order of use."""
        lanes, bias = self._lanes(), self.blocked(self._layer.folded_bias)
        constants = self.blocked(requantizer.words)
        first, second = lanes[:, 0::2], lanes[:, 1::2]
        halves = 256 * second + (first if self._stacked else first & 0xFF)
        words = pack_halves(halves[..., 0], halves[..., 1]).swapaxes(1, 2)

        def part(blocks: Array, filters: int) -> Array:
            pairs, results = (filters + 1) // 2, []
            for index in range(filters):
                results += [bias[blocks, index]] * (index % 2) + [constants[blocks, index]]
            stream = word_stream(bias[blocks, 0:filters:2], words[blocks, :, :pairs], *results)
            return stream.reshape(self._layer.parts, -1)

        whole, rest = divmod(self._layer.group_filters, self.block)
        numbers = np.arange(len(lanes)).reshape(-1, self.blocks)
        parts = [(numbers[:, :whole].ravel(), self.block), (numbers[:, whole:].ravel(), rest)]
        return np.concatenate([part(*pair) for pair in parts if pair[0].size], axis=1)

    def _routine(self, requantizer: Requantizer) -> Helper:
        asm, filters = Thumb2(), self._layer.group_filters
        blocks, rest = divmod(filters, self.block)
        asm.add("r3", blocks * self.block, "r2")
        asm.push(["r0", "r2", "r3"], "patches, output, where whole blocks end")
        if blocks:
            top = asm.label()
            output, end = self._emit_block(asm, requantizer, self.block)
            asm(f"ldr {end}, [sp, #8]")
            asm(f"add {output}, #{self.block}")
            asm(f"str {output}, [sp, #4]")
            asm(f"cmp {output}, {end}")
            asm(f"bne {top}")
        if rest:
            self._emit_block(asm, requantizer, rest)
        return asm.routine(
            "tile",
            f"{filters} filters over {self.pixels} patch(es) of {self.patches.length} elements.",
            ["const void *patches", "const uint32_t *weights", "int8_t *output"],
        )

    def _emit_block(self, asm: Thumb2, requantizer: Requantizer, filters: int) -> tuple[str, str]:
        """Returns the register that holds the output pointer, and a spare one."""
        pixels, pairs = self.pixels, (filters + 1) // 2
        spare = _FREE[: len(_FREE) - 2 * pixels * pairs]
        sums = np.reshape(_FREE[len(spare) :], (2 * pairs, pixels)).tolist()
        asm(f"ldr {_PATCHES}, [sp]", f"{filters} filter(s)")
        for pair in range(pairs):
            asm(f"ldr {sums[2 * pair][-1]}, [{_STREAM}], #4", "bias")

        unit = 1 + self._widens  # a word of bytes lasts for two steps
        looped = self.patches.length // 4 if self._widens else self._steps
        head, turns, unroll = split_loop(looped, self.unroll // unit // self._step_length(pairs))

        def emit_steps(steps: range, skipped: int = 0) -> None:
            for step in steps:
                self._emit_step(asm, sums, spare, step, skipped)

        emit_steps(range(head * unit))
        if turns:
            with asm.repeat(spare[-1], turns):
                emit_steps(range(head * unit, (head + unroll) * unit))
                asm.add(_PATCHES, 4 * pixels * unroll)
        emit_steps(range(looped * unit, self._steps), 4 * turns * unroll)
        self._emit_results(asm, requantizer, sums[:filters], spare)
        return spare[4], spare[0]

    def _emit_step(
        self,
        asm: Thumb2,
        sums: list[list[str]],
        spare: list[str],
        step: int,
        skipped: int,
    ) -> None:
        """`skipped` is how many bytes the pointer to the patches has moved on."""
        pixels, pairs = self.pixels, len(sums) // 2
        codes, words = spare[:pixels], spare[pixels : pixels + pairs]
        # Loads stay together, because all but the first of a run take a single cycle.
        for word in words:
            asm(f"ldr {word}, [{_STREAM}], #4")
        if self._widens:
            offset = min(step // 2 * 4, self.patches.length - 4) - skipped
            asm(f"ldr {codes[0]}, [{_PATCHES}, #{offset}]")
            asm(f"sxtb16 {codes[0]}, {codes[0]}{', ror #8' * (step % 2)}")
        else:
            for pixel, code in enumerate(codes):
                asm(f"ldr {code}, [{_PATCHES}, #{4 * (step * pixels + pixel)}]")
        for pair, word in enumerate(words):
            first, second = sums[2 * pair : 2 * pair + 2]
            upper = word if self._stacked else spare[pixels + pairs]
            if not self._stacked:
                asm(f"sxtb16 {upper}, {word}, ror #8")
            # Both start from the first filter's bias, which waits in its last sum.
            bias = first[-1] if step == 0 else None
            for total, code in zip(second, codes, strict=True):
                if bias and not self._stacked:
                    asm(f"smuad {total}, {code}, {upper}")
                else:
                    asm(f"smlad {total}, {code}, {upper}, {bias or total}")
            asm(f"sxtb16 {word}, {word}")
            for total, code in zip(first, codes, strict=True):
                asm(f"smlad {total}, {code}, {word}, {bias or total}")

    def _emit_results(
        self, asm: Thumb2, requantizer: Requantizer, sums: list[list[str]], spare: list[str]
    ) -> None:
        output, bias = spare[4], _PATCHES
        if self._stacked:
            for first, second in zip(sums[0::2], sums[1::2], strict=False):
                for part, whole in zip(first, second, strict=True):
                    asm(f"sub {whole}, {whole}, {part}")
        asm(f"ldr {output}, [sp, #4]", "requantize")
        for index, totals in enumerate(sums):
            if index % 2:
                asm(f"ldr {bias}, [{_STREAM}], #4")
            requantizer.load(asm, _STREAM, spare, is_first=index == 0)
            for pixel, total in enumerate(totals):
                if index % 2:
                    asm(f"add {total}, {bias}, {total}{', asr #8' * self._stacked}")
                place = f"[{output}, #{pixel * self._layer.output_step + index}]"
                requantizer.store(asm, total, spare, place)
