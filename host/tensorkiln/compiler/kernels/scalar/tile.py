"""Two products in one multiply, for cores that have no SIMD.

The upper half of (x0 + x1 * 2**16) * (w1 + w0 * 2**16) is x0 * w0 + x1 * w1, less 1 if x0 * w1 is
negative. With 129 added to x0, that is so just when w1 is, and the bias takes both corrections.
Where the half could overflow, w0 is cut short, and what was cut off is added afterwards.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.trained import is_updatable
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.assembly import CFallback
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.movers import Mover
from tensorkiln.compiler.kernels.packing import bytes_as_words
from tensorkiln.compiler.kernels.patches import Widened
from tensorkiln.compiler.kernels.portable.conv import SummingTile
from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.scalar.instruction_sets import (
    BLOCKS,
    COLUMNS,
    END,
    SUMS,
    InstructionSet,
)
from tensorkiln.compiler.kernels.tiling import Tile, split_loop
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

_OFFSET = 129
_UNROLL = 256
# Each cut takes a word of flash. Trained weights need few, but uniform noise one in eight.
_MOST_CUT, _FREE_CUTS, _USUAL_CUT = 0.06, 256, 0.01


class _Lanes(Widened):
    unit = (0, 1)

    def pair(self, k: KernelBuilder, low: Expr, high: Expr) -> Expr:
        return high * 2**16 + low + _OFFSET


def tiles(
    instruction_set: type[InstructionSet], mover: Mover
) -> Callable[[Conv, Machine], Iterator[Tile]]:
    def generate(layer: Conv, machine: Machine) -> Iterator[Tile]:
        if not layer.is_int8 or layer.is_packed or layer.weights[0].size >= 2**15:
            return
        free = len(instruction_set.temporaries) - max(
            instruction_set.registers - machine.hardware.registers, 0
        )
        order = _Lanes(layer, 1, mover).order()
        cut = int(np.count_nonzero(_split(layer.matrix[:, order])[2])) / layer.weights.size
        cut = _USUAL_CUT if is_updatable() else cut
        for pixels in range(1, 10) if cut <= _MOST_CUT + _FREE_CUTS / layer.weights.size else ():
            for pairs in range(1, (layer.group_filters + 1) // 2 + 1):
                if _operands(pixels, pairs) + 2 * pixels * pairs > free:
                    break
                yield _PairTile(instruction_set, _Lanes(layer, pixels, mover), pairs)

    return generate


def _operands(pixels: int, pairs: int) -> int:
    """Two for weights, one for a product, and those that hold the patches' words."""
    return 3 + (max(pixels, 2) if pairs > 1 else 2)


def _split(weights: Array) -> tuple[Array, Array, Array]:
    """For each step along the last axis: w0, w1, and what was cut off w0."""
    padding = [(0, 0)] * (weights.ndim - 1) + [(0, weights.shape[-1] % 2)]
    padded = np.pad(weights.astype(np.int32), padding)
    w0, w1 = padded[..., 0::2], padded[..., 1::2]
    limit = (2**15 - 2 - 128 * np.abs(w1)) // 256
    kept = w0.clip(-limit, limit)
    return kept, w1, w0 - kept


class _PairTile(SummingTile):
    """A word of weights has one step of two filters, as bytes that are 128 too large."""

    key, method = "packed", "two products a multiply"

    def __init__(self, instruction_set: type[InstructionSet], patches: _Lanes, pairs: int) -> None:
        super().__init__(patches, 2 * pairs, _UNROLL)
        self._instruction_set, self._steps, self._pairs = instruction_set, patches.steps, pairs

    def surplus(self) -> Array:
        w0, w1, cut = self._halves
        surplus = (_OFFSET * (w0 + cut) - (w1 < 0)).sum(axis=2).reshape(self.layer.parts, -1)
        return np.asarray(surplus[:, : self.layer.group_filters].ravel())

    def packed(self) -> Array:
        w0, w1, _ = self._halves
        lanes = np.stack([w1, w0], axis=2).reshape(-1, self._pairs, 2, 2, self._steps)
        return bytes_as_words(lanes.transpose(0, 4, 1, 3, 2) + 128)

    def emit_sums(
        self,
        k: KernelBuilder,
        patches: Place,
        weights: Place,
        sums: Place,
        first: Expr,
        blocks: Expr,
    ) -> None:
        k.call(self._routine(), patches.pointer(), weights.pointer(), sums.pointer(), blocks)
        if self._halves[2].any() or is_updatable():
            self._emit_cuts(k, patches, sums, first, blocks)

    @functools.cached_property
    def _halves(self) -> tuple[Array, Array, Array]:
        return _split(self.weights())

    def _step_length(self) -> int:
        """In instructions."""
        m = self._instruction_set()
        start = len(m.asm.lines)
        self._emit_steps(m, m.temporaries[-self.pixels * self.block :], 1, is_start=False)
        return len(m.asm.lines) - start

    def _emit_cuts(
        self, k: KernelBuilder, patches: Place, sums: Place, first: Expr, blocks: Expr
    ) -> None:
        """Each is a word: the amount in its top byte, then its filter in the chunk and its step."""
        cut = self._halves[2]
        block, member, step = np.nonzero(cut)
        member += block % self.blocks % self.chunk_blocks * self.block
        entries = cut[cut != 0] * 2**24 + member * 2**16 + step
        cuts = k.constant("cuts", entries.astype(np.int32))
        starts = np.searchsorted(block, np.arange(len(cut) + 1))
        most = cut.size if is_updatable() else starts[-1]
        bounds = k.constant("bounds", starts.astype(np.min_scalar_type(most)))
        end = k.let("end", wide(bounds[first + blocks]))
        usual = _USUAL_CUT * cut.size * 2 if is_updatable() else len(entries)
        chunks = self.layer.parts * -(-self.blocks // self.chunk_blocks)
        with k.loop("i", end, k.let("start", wide(bounds[first])), usual / chunks) as i:
            entry = k.let("cut", cuts[i])
            amount = k.let("amount", entry >> 24)
            totals = sums + k.let("total", (entry >> 16 & 0xFF) * self.pixels)
            words = patches + k.let("word", (entry & 0xFFFF) * self.pixels)
            for pixel in range(self.pixels):
                k.put(totals + pixel, totals[pixel] + amount * wide(words[pixel].astype("uint16")))

    def _routine(self) -> Helper:
        m, step_bytes = self._instruction_set(), 4 * self.pixels
        pointer, count, spare = m.temporaries[:3]
        sums = m.temporaries[_operands(self.pixels, self._pairs) :][: self.pixels * self.block]
        most = min(self.unroll // self._step_length(), m.reach // step_bytes // 2)
        head, turns, unroll = split_loop(self._steps, most)
        if turns:
            m.add(m.patches, self._steps * step_bytes)
            m.store(m.patches, "sp", 4 * END, spare)
        top = m.asm.label(lambda arguments: arguments[3].value)
        m.load(m.patches, "sp", 4 * COLUMNS)
        self._emit_steps(m, sums, head, is_start=True)
        if turns:
            m.add(m.patches, head * step_bytes)
            inner = m.asm.label(turns)
            self._emit_steps(m, sums, unroll, is_start=False)
            m.add(m.patches, unroll * step_bytes)
            m.load(spare, "sp", 4 * END)
            m.branch_unless_equal(m.patches, spare, inner)
        m.load(pointer, "sp", 4 * SUMS)
        m.load(count, "sp", 4 * BLOCKS)
        for index, total in enumerate(sums):
            m.store(total, pointer, 4 * index, spare)
        for register, change, slot in ((pointer, 4 * len(sums), SUMS), (count, -1, BLOCKS)):
            m.add(register, change)
            m.store(register, "sp", 4 * slot, spare)
        m.branch_unless_equal(count, None, top)
        return m.asm.routine(
            "sums",
            f"Blocks of {self.block} filters over {self.pixels} patch(es) of {self._steps} pairs.",
            [
                "const uint32_t *patches",
                "const uint32_t *weights",
                "int32_t *sums",
                "int32_t blocks",
            ],
            CFallback(m.condition, self._in_c()),
        )

    def _emit_steps(
        self, m: InstructionSet, sums: tuple[str, ...], steps: int, is_start: bool
    ) -> None:
        even, odd, *held, spare = m.temporaries[: _operands(self.pixels, self._pairs)]
        held, offset = [register for register in held if register != spare], 0
        for step, pair in np.ndindex(steps, self._pairs):
            offset = m.next_word(odd, offset)
            for pixel in range(self.pixels):
                # Loads stay together, because a Cortex-M3 overlaps them.
                if pair == 0 and pixel % len(held) == 0:
                    for ahead, register in zip(range(pixel, self.pixels), held, strict=False):
                        m.load(register, m.patches, 4 * (step * self.pixels + ahead))
                if pixel == 0:
                    m.unpack(even, odd)
                word, is_last = held[pixel % len(held)], pixel == self.pixels - 1
                for index, weights in enumerate((even, odd)):
                    is_used_up = index == 1 and pair == self._pairs - 1
                    into = weights if is_last else word if is_used_up else spare
                    total = sums[(2 * pair + index) * self.pixels + pixel]
                    m.product(total, word, weights, into, is_start and step == 0)
        m.add(m.weights, offset)

    def _in_c(self) -> str:
        pixels, pairs, steps = self.pixels, self._pairs, self._steps
        return f"""\
for (int32_t i = 0; i < blocks * {self.block * pixels}; i++) {{
    const int32_t filter = i / {pixels}, first = filter / {self.block} * {steps * pairs};
    sums[i] = 0;
    for (int32_t step = 0; step < {steps}; step++) {{
        const uint32_t word = weights[first + step * {pairs} + filter / 2 % {pairs}];
        const uint32_t lanes = (word >> filter % 2 * 8 & 0xff00ffu) - 0x800080u;
        sums[i] += (int32_t)(patches[step * {pixels} + i % {pixels}] * lanes) >> 16;
    }}
}}"""
