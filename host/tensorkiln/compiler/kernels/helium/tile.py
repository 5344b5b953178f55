"""The inner routine of a convolution: VMLADAV's 16 products, for four filters at a time."""

from collections.abc import Iterator

import numpy as np

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.helium.requantize import Requantizer, TopByte
from tensorkiln.compiler.kernels.helium.rows_in_place import RowsInPlace, Scattered
from tensorkiln.compiler.kernels.helium.vectors import REACH, VECTORS, predicated, streamed
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.loops.patches import Patches
from tensorkiln.compiler.kernels.loops.tiling import Tile, split_loop
from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.routines import Address, Cursor, Register, Routine
from tensorkiln.compiler.kernels.routines.instruction_sets.helium import HELIUM
from tensorkiln.compiler.kernels.weights.packing import bytes_as_words, word_stream
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

_UNROLL, _MOST_UNROLL = 100, 200  # within the reach of a loop around both passes
_MIDDLE = -REACH[0]  # where the pointers rest, to reach the most of a patch
_LANES = {16: "s8", 8: "s16", 4: "s32"}


def tiles(layer: Conv, machine: Machine) -> Iterator[Tile]:
    for pixels in (1, 2, 3) if layer.is_int8 and machine.hardware.registers >= 13 else ():
        yield _VectorTile(layer, Patches(layer, pixels, VECTORS), machine)
        if (in_place := RowsInPlace(layer, pixels)).is_possible:
            yield _RowTile(layer, in_place, machine)


class _VectorTile(Tile):
    """With several pixels, the four filters take two passes. The last vector of a patch has fewer
    and wider lanes, or else a predicate, so that neither patches nor weights need filling up."""

    key, method = "vmladav", "VMLADAV"

    def __init__(self, layer: Conv, patches: Patches, machine: Machine) -> None:
        super().__init__(patches, 4, _UNROLL, machine)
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
        parameters = ["const int8_t *patches", "const uint32_t *weights", "int8_t *output"]
        parameters += [f"const int8_t *patch{n + 1}" for n in range(others)]
        r = Routine(HELIUM, self.machine, parameters)
        filters = self.layer.group_filters
        requantizer = self._requantizer
        patches, limits = self._pointers(r), requantizer.limits(r, 32)
        is_alone = self.pixels == 1  # which leaves registers free, for what all filters share
        zero = requantizer.zero(r) if is_alone else None
        shared = requantizer.load(r) if is_alone and requantizer.loads_once else None
        left, tail = (r.constant(filters), None) if filters % 4 else (None, self._tail_lanes(r))
        with r.repeat(-(-filters // 4), is_in_hardware=not self._split()[1]):
            sums = self._emit_sums(r, patches, self._tail_lanes(r) if left else tail)
            biases = streamed(r, "vldrw.u32", 16)
            sums = [r("vadd.i32", each, biases) for each in sums]
            values = requantizer.scale(r, sums, shared or requantizer.load(r))
            zero = zero if is_alone else requantizer.zero(r)
            self._emit_stores(
                r, [requantizer.limited(r, each, 32, limits, zero) for each in values], left
            )
        purpose = (
            f"{filters} filters over {self.pixels} patch(es) of {self.patches.length} elements."
        )
        return r.finish("tile", purpose, (self.key, self.pixels, self.block))

    def _split(self) -> tuple[int, int, int]:
        return split_loop(self._vectors, min(self.unroll, _MOST_UNROLL) // self._step_length)

    def _pointers(self, r: Routine) -> list[Register]:
        return [
            r.plus(r.arguments[0], n * self.patches.length + _MIDDLE) for n in range(self.pixels)
        ]

    def _tail_lanes(self, r: Routine) -> Register | None:
        return r("vctp.8", r.constant(self._tail)) if self._tail not in (0, *_LANES) else None

    def _emit_stores(self, r: Routine, codes: list[Register], left: Register | None) -> None:
        """`left` counts the filters, unless they come in fours."""
        output, step, lanes = r.arguments[2], self.layer.output_step, left and r("vctp.32", left)
        if self.pixels == 1:
            predicated(r, "vstrb.s32", lanes, codes[0], Address(output, 4, "after"))
        else:
            middle = min((self.pixels - 1) * step, REACH[-1])
            place = Cursor(r, r.plus(output, middle), REACH, middle)
            for pixel, vector in enumerate(codes):
                predicated(r, "vstrb.s32", lanes, vector, place.at(pixel * step))
            r.advance(output, 4)
        if left:
            r.advance(left, -4)

    def _emit_sums(
        self, r: Routine, pointers: list[Register], tail: Register | None
    ) -> list[Register]:
        """For each pixel, a vector of the four filters' sums."""
        vectors = [r.register("q") for _ in pointers]
        for members in self._passes:
            sums = [[r.register("e") for _ in members] for _ in pointers]
            patches = [Cursor(r, each, REACH, _MIDDLE) for each in pointers]
            self._emit_products(r, sums, patches, tail)
            for vector, patch, totals in zip(vectors, patches, sums, strict=True):
                patch.move(_MIDDLE)
                for lane, *pair in zip(members[0::2], totals[0::2], totals[1::2], strict=True):
                    r("vmov lanes 1", vector, *pair) if lane else r(
                        "vmov lanes 0", *pair, to=vector
                    )
        return vectors

    def _emit_products(
        self, r: Routine, sums: list[list[Register]], patches: list[Cursor], tail: Register | None
    ) -> None:
        head, turns, unroll = self._split()
        for step in range(head):
            self._emit_step(r, sums, [patch.at(16 * step) for patch in patches], step == 0)
        if turns:
            for patch in patches:
                patch.move(16 * head)
                patch.position = 16 * self._vectors
            with r.repeat(turns, is_in_hardware=True):
                for _ in range(unroll):
                    self._emit_step(r, sums, [Address(p.register, 16, "after") for p in patches])
        if self._tail:
            places = [patch.at(16 * self._vectors) for patch in patches]
            self._emit_step(r, sums, places, not self._vectors, self._tail, tail)

    def _emit_step(
        self,
        r: Routine,
        sums: list[list[Register]],
        places: list[Address],
        is_first: bool = False,
        size: int = 16,
        lanes: Register | None = None,
    ) -> None:
        kind, weights = _LANES.get(size, "s8"), list[Register]()
        for totals, place in zip(sums, places, strict=True):
            inputs = predicated(r, f"vldrb.{kind}", lanes, place)
            for index, total in enumerate(totals):
                if index == len(weights):
                    weights.append(streamed(r, f"vldrb.{kind}", size))
                if is_first:
                    r(f"vmladav.{kind}", inputs, weights[index], to=total)
                else:
                    r(f"vmladava.{kind}", total, inputs, weights[index])


class _RowTile(_VectorTile):
    """Takes a pointer for each patch, and steps from row to row of the image."""

    key, method = "vmladav-rows", "VMLADAV on rows in place"
    patches: RowsInPlace
    shares = (1,)

    def _pointers(self, r: Routine) -> list[Register]:
        return [r.plus(each, _MIDDLE) for each in (r.arguments[0], *r.arguments[3:])]

    def _split(self) -> tuple[int, int, int]:
        return self._vectors, 0, 0

    def _emit_products(
        self, r: Routine, sums: list[list[Register]], patches: list[Cursor], tail: Register | None
    ) -> None:
        rows, run, pitch = self.patches.rows, self.patches.run, self.patches.pitch
        for row, vector in np.ndindex(rows, run // 16):
            places = [patch.at(row * pitch + 16 * vector) for patch in patches]
            self._emit_step(r, sums, places, is_first=row == vector == 0)
