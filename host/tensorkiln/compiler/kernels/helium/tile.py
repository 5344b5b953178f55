"""The inner routine of a convolution: VMLADAV's 16 products, for four filters at a time."""

from collections.abc import Iterator

import numpy as np

from tensorkiln.compiler.ir.graph import Expr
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
from tensorkiln.compiler.kernels.helium.requantize import CODE, Requantizer, TopByte
from tensorkiln.compiler.kernels.helium.rows_in_place import RowsInPlace, Scattered
from tensorkiln.compiler.kernels.packing import bytes_as_words, word_stream
from tensorkiln.compiler.kernels.patches import Patches
from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.tiling import Tile, split_loop
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

# VMLADAV sums into even registers only, and widening loads and narrowing stores take their
# address from low ones.
_SUMS = ("r0", "r2", "r4", "r6", "r8", "r10")
_PATCHES, _LEFT = ("r3", "r7", "r5"), "r12"
_SPARE, _SPARE_WHEN_ALONE = ("q3", "q4", "q5"), ("q1", "q2", "q5")
_UNROLL, _MOST_UNROLL = 100, 200  # within the reach of a loop around both passes
_MIDDLE = -REACH[0]  # where the pointers rest, to reach the most of a patch
_LANES = {16: ("u8", "s8"), 8: ("s16", "s16"), 4: ("s32", "s32")}  # of a load, and of the products


def tiles(layer: Conv, machine: Machine) -> Iterator[Tile]:
    for pixels in (1, 2, 3) if layer.is_int8 and machine.hardware.registers >= 13 else ():
        yield _VectorTile(layer, Patches(layer, pixels, VECTORS))
        if (in_place := RowsInPlace(layer, pixels)).is_possible:
            yield _RowTile(layer, in_place)


class _VectorTile(Tile):
    """With several pixels, the four filters take two passes. The last vector of a patch has fewer
    and wider lanes, or else a predicate, so that neither patches nor weights need filling up."""

    key, method = "vmladav", "VMLADAV"

    def __init__(self, layer: Conv, patches: Patches) -> None:
        super().__init__(patches, 4, _UNROLL)
        self._requantizer = (TopByte if TopByte.can_handle(layer) else Requantizer)(layer)
        self._passes = [(0, 2, 1, 3)] if self.pixels == 1 else [(0, 2), (1, 3)]
        self._vectors, self._tail = divmod(patches.length, 16)
        width = len(self._passes[0])
        self._step_length = self.pixels + width + self.pixels * width

    def emit(
        self, k: KernelBuilder, patches: Place, weights: Place, output: Place, group: Expr
    ) -> None:
        span = (self.pixels - 1) * self.layer.output_step + self.layer.group_filters
        first, *others = patches.pointers if isinstance(patches, Scattered) else [patches.pointer()]
        k.call(self._routine(len(others)), first, weights.pointer(), output.pointer(span), *others)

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

    def _routine(self, others: int) -> Helper:
        asm, filters = Thumb2(float_registers=True), self.layer.group_filters
        self._point_at_patches(asm)
        asm(f"mov {self._output}, r2")
        self._requantizer.set_limits(asm, 32, "r0")
        if self.pixels == 1:  # which leaves registers free, for what all filters share
            asm(f"movs {_PATCHES[1]}, #{self._requantizer.zero_point & 0xFF}")
            if self._requantizer.loads_once:
                self._requantizer.load(asm, _SPARE_WHEN_ALONE, "r0")
        if not filters % 4:
            self._predicate_tail(asm)
        if filters % 4 or self._split()[1]:
            asm.set(_LEFT, filters)
            top = asm.label(-(-filters // 4))
            self._emit_block(asm, is_ragged=filters % 4 > 0)
            asm(f"subs {_LEFT}, #4")
            asm(f"bgt {top}")
        else:
            with low_overhead_loop(asm, filters // 4):
                self._emit_block(asm, is_ragged=False)
        parameters = ["const int8_t *patches", "const uint32_t *weights", "int8_t *output"]
        return asm.routine(
            "tile",
            f"{filters} filters over {self.pixels} patch(es) of {self.patches.length} elements.",
            [*parameters, *(f"const int8_t *patch{n + 1}" for n in range(others))],
            CFallback(HAS_HELIUM, self._in_c(), (CODE,)),
        )

    @property
    def _output(self) -> str:
        return "r5" if self.pixels == 1 else "r11"

    def _split(self) -> tuple[int, int, int]:
        return split_loop(self._vectors, min(self.unroll, _MOST_UNROLL) // self._step_length)

    def _emit_block(self, asm: Thumb2, is_ragged: bool) -> None:
        if is_ragged:
            self._predicate_tail(asm)
        for members in self._passes:
            self._emit_pass(asm, members)
        results, step = self._emit_codes(asm), self.layer.output_step
        if is_ragged:
            asm(f"vctp.32 {_LEFT}")
        if self.pixels == 1:
            predicated(asm, is_ragged, "vstrb", f".32 q0, [{self._output}], #4")
            return
        place = Cursor(asm, "r2", REACH, min((self.pixels - 1) * step, REACH[-1]))
        asm.add("r2", place.position, self._output)
        for pixel, result in enumerate(results):
            predicated(asm, is_ragged, "vstrb", f".32 {result}, {place.at(pixel * step)}")
        asm.add(self._output, 4)

    def _emit_codes(self, asm: Thumb2) -> list[str]:
        results, requantizer = [f"q{pixel}" for pixel in range(self.pixels)], self._requantizer
        is_alone = self.pixels == 1
        spare, zero_point = (_SPARE_WHEN_ALONE, _PATCHES[1]) if is_alone else (_SPARE, "r0")
        asm(f"vldrw.u32 q3, [{STREAM}], #16", "biases")
        for result in results:
            asm(f"vadd.i32 {result}, {result}, q3")
        if not (is_alone and requantizer.loads_once):
            requantizer.load(asm, spare, "r0")
        requantizer.scale(asm, results, spare, "r0")
        if requantizer.zero_point and not is_alone:
            asm(f"movs {zero_point}, #{requantizer.zero_point & 0xFF}")
        requantizer.limit(asm, results, 32, zero_point)
        return results

    def _point_at_patches(self, asm: Thumb2) -> None:
        for pixel, patch in enumerate(_PATCHES[: self.pixels]):
            asm.add(patch, pixel * self.patches.length + _MIDDLE, "r0")

    def _element_in_c(self) -> str:
        return f"patches[pixel * {self.patches.length} + i]"

    def _predicate_tail(self, asm: Thumb2) -> None:
        if self._tail and self._tail not in _LANES:
            asm(f"movs r0, #{self._tail}")
            asm("vctp.8 r0")

    def _emit_pass(self, asm: Thumb2, members: tuple[int, ...]) -> None:
        sums = np.reshape(_SUMS[: self.pixels * len(members)], (self.pixels, -1)).tolist()
        patches = [Cursor(asm, patch, REACH, _MIDDLE) for patch in _PATCHES[: self.pixels]]
        self._emit_products(asm, sums, patches)
        for pixel, (patch, totals) in enumerate(zip(patches, sums, strict=True)):
            patch.move(_MIDDLE)
            for lane, low, high in zip(members[0::2], totals[0::2], totals[1::2], strict=True):
                asm(f"vmov q{pixel}[{lane + 2}], q{pixel}[{lane}], {low}, {high}")

    def _emit_products(self, asm: Thumb2, sums: list[list[str]], patches: list[Cursor]) -> None:
        head, turns, unroll = self._split()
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

    def _emit_step(
        self, asm: Thumb2, sums: list[list[str]], places: list[str], size: int, is_first: bool
    ) -> None:
        """Loads and products alternate, so that the core can overlap them."""
        load, product = _LANES.get(size, _LANES[16])
        for pixel, (totals, place) in enumerate(zip(sums, places, strict=True)):
            predicated(asm, size not in _LANES, "vldrb", f".{load} q3, {place}")
            for index, total in enumerate(totals):
                weights = f"q{4 + index % 2}"
                if pixel == 0:
                    asm(f"vldrb.{load} {weights}, [{STREAM}], #{size}")
                asm(f"vmladav{'' if is_first else 'a'}.{product} {total}, q3, {weights}")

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
            total += (uint32_t)({self._element_in_c()} * weight);
        }}
        output[pixel * {layer.output_step} + filter] =
            {self._requantizer.in_c("total", f"(block + {length + 4})", "lane")};
    }}
}}"""


class _RowTile(_VectorTile):
    """Takes a pointer for each patch, and steps from row to row of the image."""

    key, method = "vmladav-rows", "VMLADAV on rows in place"
    patches: RowsInPlace
    shares = (1,)

    def _point_at_patches(self, asm: Thumb2) -> None:
        if self.pixels > 1:
            asm.add(_PATCHES[1], _MIDDLE, "r3")
        if self.pixels > 2:
            asm(f"ldr {_PATCHES[2]}, [sp, #{asm.SAVED_BYTES + asm.SAVED_FLOAT_BYTES}]")
            asm.add(_PATCHES[2], _MIDDLE)
        asm.add(_PATCHES[0], _MIDDLE, "r0")

    def _split(self) -> tuple[int, int, int]:
        return self._vectors, 0, 0

    def _element_in_c(self) -> str:
        starts = ["patches", "patch1", "patch2"][: self.pixels]
        choices = "".join(f"pixel == {n} ? {start} : " for n, start in enumerate(starts[:-1]))
        run, pitch = self.patches.run, self.patches.pitch
        return f"({choices}{starts[-1]})[i / {run} * {pitch} + i % {run}]"

    def _emit_products(self, asm: Thumb2, sums: list[list[str]], patches: list[Cursor]) -> None:
        rows, run, pitch = self.patches.rows, self.patches.run, self.patches.pitch
        for row, vector in np.ndindex(rows, run // 16):
            places = [patch.at(row * pitch + 16 * vector) for patch in patches]
            self._emit_step(asm, sums, places, 16, is_first=row == vector == 0)
