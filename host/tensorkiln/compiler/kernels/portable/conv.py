"""Tiles whose sums go through a small buffer, from which C makes the outputs."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import Weighted
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.loops.copiers import Copier
from tensorkiln.compiler.kernels.loops.patches import Patches
from tensorkiln.compiler.kernels.loops.tiling import Tile
from tensorkiln.compiler.kernels.portable.results import Finisher, finisher
from tensorkiln.compiler.kernels.weights.compact import WIDENERS
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

SUMS_PARAMETERS = ("const void *patches", "const void *weights", "void *sums", "int32_t blocks")
_SUMS = 96  # the most that the buffer holds


class Chunk(NamedTuple):
    """The blocks of filters whose sums are in the buffer at one time."""

    patches: Place
    weights: Place
    sums: Place
    first: Expr  # its first block, counted over all groups
    blocks: Expr

    @property
    def arguments(self) -> list[Expr]:
        """For a routine that takes SUMS_PARAMETERS."""
        return [self.patches.pointer(), self.weights.pointer(), self.sums.pointer(), self.blocks]


class SummingTile(Tile):
    """Takes the filters in chunks of a few blocks."""

    lanes = 1  # weights of one filter that lie side by side

    @property
    def sum_dtype(self) -> str:
        """Of the sums of products, without the bias."""
        return str(self.layer.sum_dtype)

    @property
    def chunk_blocks(self) -> int:
        return int(min(self.blocks, max(_SUMS // (self.pixels * self.block), 1)))

    @property
    def chunk(self) -> int:
        return int(self.chunk_blocks * self.block)

    def packed(self) -> Array:
        """[block, ...]"""
        return self.weights().swapaxes(1, 2)

    @property
    def stored_type(self) -> str:
        return "uint16" if self.layer.weights.dtype.name in WIDENERS else self.packed().dtype.name

    @abstractmethod
    def emit_sums(self, k: KernelBuilder, chunk: Chunk) -> None:
        """Fills the buffer of sums."""

    def sum_index(self, member: Expr, pixel: Expr) -> Expr:
        return member * self.pixels + pixel

    def surplus(self) -> Array | int:
        return 0

    @property
    def scratch_bytes(self) -> int:
        itemsize = np.dtype(self.sum_dtype).itemsize
        return int(self.patches.nbytes + self.pixels * self.chunk * itemsize)

    def emit(
        self, k: KernelBuilder, patches: Place, weights: Place, output: Place, group: Expr
    ) -> None:
        self.emit_with(k, patches, weights, output, finisher(k, self.layer, self.surplus()), group)

    def emit_with(
        self,
        k: KernelBuilder,
        patches: Place,
        weights: Place,
        output: Place,
        for_filter: Finisher,
        group: Expr = 0,
    ) -> None:
        layer, filters = self.layer, self.layer.group_filters
        sums = Place(k.scratch("sums", self.sum_dtype, self.pixels * self.chunk))
        chunk_size = self.chunk_blocks * self.packed()[0].nbytes // weights.itemsize
        with k.loop("chunk", -(-filters // self.chunk)) as chunk:
            start = chunk * self.chunk
            count = self.chunk
            if filters % self.chunk:
                count = k.let("count", tirx.min(filters - start, self.chunk))
            first = group * self.blocks + chunk * self.chunk_blocks
            blocks = tirx.truncdiv(count + self.block - 1, self.block)
            self.emit_sums(k, Chunk(patches, weights + chunk * chunk_size, sums, first, blocks))
            with k.loop("member", count) as member:
                finish = for_filter(group * filters + start + member)
                totals = [k.let("sum", sums[self.sum_index(member, p)]) for p in range(self.pixels)]
                for pixel, total in enumerate(totals):
                    k.put(output + pixel * layer.output_step + (start + member), finish(total))


def read_weight(k: KernelBuilder, layer: Weighted, stored: Expr) -> Expr:
    """As the type of the products."""
    if widener := WIDENERS.get(layer.weights.dtype.name):
        return k.let("w", k.value_of(widener, stored, dtype="float32"))
    return k.let("w", stored.astype("float32") if layer.sum_dtype == "float32" else wide(stored))


def operand(value: Expr) -> Expr:
    return value if str(value.ty) == "float32" else wide(value)


class _PlainTile(SummingTile):
    key = method = "portable"

    def emit_sums(self, k: KernelBuilder, chunk: Chunk) -> None:
        layer, length, (patches, weights, sums, _, blocks) = self.layer, self.patches.length, chunk
        with k.loop("block", blocks) as block:
            totals = {
                (member, pixel): k.variable("sum", 0, layer.sum_dtype)
                for member, pixel in np.ndindex(self.block, self.pixels)
            }
            with k.loop("i", length) as i:
                xs = [k.let("x", operand(patches[p * length + i])) for p in range(self.pixels)]
                for member in range(self.block):
                    index = (block * length + i) * self.block + member
                    weight = read_weight(k, layer, weights[index])
                    for pixel, x in enumerate(xs):
                        total = totals[member, pixel]
                        k.store(total, 0, total[0] + x * weight)
            for (member, pixel), total in totals.items():
                k.put(sums + self.sum_index(block * self.block + member, pixel), total[0])


def plain_tiles(copier: Copier, taken: int) -> Callable[[Weighted, Machine], Iterator[Tile]]:
    """`taken` is how many registers the C compiler needs for pointers and counters."""

    def tiles(layer: Weighted, machine: Machine) -> Iterator[Tile]:
        in_fpu = layer.sum_dtype == "float32" and machine.hardware.fpu
        available = 28 if in_fpu else machine.hardware.registers - taken
        for pixels, block in itertools.product((1, 2, 4), (1, 2, 3, 4, 8)):
            words = np.dtype(layer.sum_dtype).itemsize // 4
            fits = pixels * block * words + pixels + 1 <= available or pixels * block == 1
            if fits and block <= layer.group_filters:
                yield _PlainTile(Patches(layer, pixels, copier), block, 0, machine)

    return tiles
