"""The inner routine of a convolution: VMLADAV's 16 products, for four filters at a time."""

from collections.abc import Iterator

import numpy as np

from tensorkiln.compiler.ir.graph import Expr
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
from tensorkiln.compiler.kernels.patches import Patches
from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.tiling import Tile, split_loop
from tensorkiln.hardware import Hardware
from tensorkiln.tensors import Array

# VMLADAV sums into even registers only, and narrowing stores take their address from low ones.
_SUMS = ("r0", "r2", "r4", "r6", "r8", "r10")
_PATCHES, _OUTPUT, _LEFT = ("r3", "r7", "r11"), "r5", "r12"
_UNROLL = 66


def tiles(layer: Conv, hardware: Hardware) -> Iterator[Tile]:
    for pixels in (1, 2, 3) if layer.is_int8 and hardware.registers >= 13 else ():
        yield _VectorTile(layer, Patches(layer, pixels, VECTORS))


class _VectorTile(Tile):
    """With several pixels, the four filters take two passes. The last vector of a patch is loaded
    under a predicate, so that neither patches nor weights need filling up."""

    key, method = "vmladav", "VMLADAV"

    def __init__(self, layer: Conv, patches: Patches) -> None:
        super().__init__(patches, 4, _UNROLL)
        self._requantizer = Requantizer(layer)
        self._passes = [(0, 2, 1, 3)] if self.pixels == 1 else [(0, 2), (1, 3)]
        self._vectors, self._tail = divmod(patches.length, 16)
        width = len(self._passes[0])
        self._step_length = self.pixels + width + self.pixels * width

    def block_cycles(self, hardware: Hardware) -> float:
        steps = len(self._passes) * -(-self.patches.length // 16)
        return steps * self._step_length + 9 * self.pixels + 8

    def emit(
        self, k: KernelBuilder, patches: Place, weights: Place, output: Place, group: Expr
    ) -> None:
        span = (self.pixels - 1) * self.layer.output_step + self.layer.group_filters
        k.call(self._routine(), patches.pointer(), weights.pointer(), output.pointer(span))

    def packed(self) -> Array:
        layer, weights, parts = self.layer, self.weights(), []
        for members in self._passes:
            whole, tail = np.split(weights[:, members], [16 * self._vectors], axis=2)
            vectors = whole.reshape(len(weights), len(members), -1, 16).swapaxes(1, 2)
            parts += [vectors.reshape(len(weights), -1), tail.reshape(len(weights), -1)]
        return word_stream(
            bytes_as_words(np.concatenate(parts, axis=1)),
            self.blocked(layer.folded_bias),
            *self._requantizer.stream(self.blocked(layer.multipliers), self.blocked(layer.shifts)),
        )

    def _routine(self) -> Helper:
        asm, layer, length = Thumb2(float_registers=True), self.layer, self.patches.length
        results, is_ragged = [f"q{pixel}" for pixel in range(self.pixels)], layer.group_filters % 4
        for pixel, patch in enumerate(_PATCHES[: self.pixels]):
            asm.add(patch, pixel * length, "r0")
        asm(f"mov {_OUTPUT}, r2")
        self._requantizer.set_limits(asm, 32, "r0")
        asm.set(_LEFT, layer.group_filters)
        if not is_ragged:
            self._predicate_tail(asm)
        top = asm.label()
        if is_ragged:
            self._predicate_tail(asm)
        for members in self._passes:
            self._emit_pass(asm, members)
        asm(f"vldrw.u32 q3, [{STREAM}], #16", "biases")
        for result in results:
            asm(f"vadd.i32 {result}, {result}, q3")
        self._requantizer.scale(asm, results, ("q3", "q4", "q5"), "r0")
        self._requantizer.limit(asm, results, 32, "r0")
        if is_ragged:
            asm(f"vctp.32 {_LEFT}")
        output = Cursor(asm, _OUTPUT, REACH)
        with output.advancing(4):
            for pixel, result in enumerate(results):
                predicated(
                    asm, is_ragged, "vstrb", f".32 {result}, {output.at(pixel * layer.output_step)}"
                )
        asm(f"subs {_LEFT}, #4")
        asm(f"bgt {top}")
        return asm.routine(
            "tile",
            f"{layer.group_filters} filters over {self.pixels} patch(es) of {length} elements.",
            ["const int8_t *patches", "const uint32_t *weights", "int8_t *output"],
            CFallback(HAS_HELIUM, self._in_c(), (CODE,)),
        )

    def _predicate_tail(self, asm: Thumb2) -> None:
        if self._tail:
            asm(f"movs r0, #{self._tail}")
            asm("vctp.8 r0")

    def _emit_pass(self, asm: Thumb2, members: tuple[int, ...]) -> None:
        sums = np.reshape(_SUMS[: self.pixels * len(members)], (self.pixels, -1)).tolist()
        patches = [Cursor(asm, patch, REACH) for patch in _PATCHES[: self.pixels]]
        head, turns, unroll = split_loop(self._vectors, self.unroll // self._step_length)
        for step in range(head):
            self._emit_step(asm, sums, [patch.at(16 * step) for patch in patches], 16, step == 0)
        if turns:
            for patch in patches:
                patch.move(16 * head)
            with low_overhead_loop(asm, turns):
                for _ in range(unroll):
                    self._emit_step(asm, sums, [f"[{p.register}], #16" for p in patches], 16, False)
            for patch in patches:
                patch.position = 16 * self._vectors
        if self._tail:
            places = [patch.at(16 * self._vectors) for patch in patches]
            self._emit_step(asm, sums, places, self._tail, not self._vectors)
        for pixel, (patch, totals) in enumerate(zip(patches, sums, strict=True)):
            patch.move(0)
            for lane, low, high in zip(members[0::2], totals[0::2], totals[1::2], strict=True):
                asm(f"vmov q{pixel}[{lane + 2}], q{pixel}[{lane}], {low}, {high}")

    def _emit_step(
        self, asm: Thumb2, sums: list[list[str]], places: list[str], size: int, is_first: bool
    ) -> None:
        """Loads and products alternate, so that the core can overlap them."""
        for pixel, (totals, place) in enumerate(zip(sums, places, strict=True)):
            predicated(asm, size < 16, "vldrb", f".u8 q3, {place}")
            for index, total in enumerate(totals):
                weights = f"q{4 + index % 2}"
                if pixel == 0:
                    asm(f"vldrb.u8 {weights}, [{STREAM}], #{size}")
                asm(f"vmladav{'' if is_first else 'a'}.s8 {total}, q3, {weights}")

    def _in_c(self) -> str:
        layer, length, width = self.layer, self.patches.length, len(self._passes[0])
        whole, words = 16 * self._vectors, length + 4 + self._requantizer.words
        return f"""\
for (int32_t filter = 0; filter < {layer.group_filters}; filter++) {{
    const uint32_t *block = weights + filter / 4 * {words};
    const int32_t lane = filter % 4, turn = lane % 2 * 2 + lane / 2;
    const int8_t *pass = (const int8_t *)block + turn / {width} * {width * length};
    for (int32_t pixel = 0; pixel < {self.pixels}; pixel++) {{
        uint32_t total = block[{length} + lane];
        for (int32_t i = 0; i < {length}; i++) {{
            const int32_t size = i < {whole} ? 16 : {self._tail};
            const int8_t weight = pass[i / 16 * {16 * width} + turn % {width} * size + i % 16];
            total += (uint32_t)(patches[pixel * {length} + i] * weight);
        }}
        output[pixel * {layer.output_step} + filter] =
            {self._requantizer.in_c("total", f"(block + {length + 4})", "lane")};
    }}
}}"""
