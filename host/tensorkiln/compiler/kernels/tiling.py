"""Convolution as a matrix product: a tile of a few patches is gathered, then meets every filter."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.layers import Conv, Weighted
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.cost import (
    CALL_CYCLES,
    TURN_CYCLES,
    bus_waits,
    code_waits,
    copy_cycles,
    data_waits,
)
from tensorkiln.compiler.kernels.family import Generator
from tensorkiln.compiler.kernels.patches import Patches
from tensorkiln.compiler.kernels.program import Candidate, Kernel, schedule_key
from tensorkiln.compiler.kernels.rows import suits_rows
from tensorkiln.compiler.kernels.windows import image_tensors
from tensorkiln.hardware import Hardware
from tensorkiln.tensors import Array

_SMALL_FLASH = 2**16
_PASSES = (2, 3, 4, 6, 8, 16)
_CONSTANT_BYTES = 12  # for each filter, beside its weights

L = TypeVar("L", bound=Weighted)


class Tile(ABC):
    """Applies one group's filters to the patches, `block` filters at a time."""

    key: str  # of its method
    method: str  # the same for people
    shares: tuple[float, ...] = (1, 0.5, 0.25, 2)  # of the usual unrolling, which may be tried

    def __init__(self, patches: Patches, block: int, unroll: int) -> None:
        """`unroll` bounds the instructions in the innermost loop."""
        self.patches, self.pixels, self.block, self.unroll = patches, patches.pixels, block, unroll

    @property
    def layer(self) -> Any:
        return self.patches.layer

    @property
    def blocks(self) -> int:
        return int(-(-self.layer.group_filters // self.block))

    def blocks_in(self, filters: int) -> float:
        """How many whole blocks so many filters cost."""
        return -(-filters // self.block)

    def in_passes(self, passes: int) -> Self:
        """A copy, for which each pass is a group of filters."""
        tile, patches = copy.copy(self), copy.copy(self.patches)
        tile.patches, patches.layer = patches, replace(self.layer, passes=passes)
        return tile

    def turn_cycles(self, hardware: Hardware, unroll: int) -> float:
        """What the innermost loop adds to a block."""
        return self.block_cycles(hardware) * TURN_CYCLES / unroll

    def loop_bytes(self, unroll: int) -> int:
        """Of the code that runs for each block: a loop, and what leads into it."""
        return 8 * unroll

    @abstractmethod
    def block_cycles(self, hardware: Hardware) -> float:
        """Roughly, for one block on one tile."""

    @abstractmethod
    def packed(self) -> Array:
        """The weights as the kernel reads them, in parts of one size, one after another."""

    @abstractmethod
    def emit(
        self, k: KernelBuilder, patches: Place, weights: Place, output: Place, group: Expr
    ) -> None:
        """`weights` are the group's, and `output` its first element in the tile's first pixel."""

    @property
    def scratch_bytes(self) -> int:
        return self.patches.nbytes

    def blocked(self, values: Array) -> Array:
        """[filter, ...] as [block of any group, filter in it, ...], filled up with zeros."""
        layer, rest = self.layer, values.shape[1:]
        padded = np.zeros((layer.parts, self.blocks * self.block, *rest), values.dtype)
        padded[:, : layer.group_filters] = values.reshape(layer.parts, layer.group_filters, *rest)
        return padded.reshape(layer.parts * self.blocks, self.block, *rest)

    def weights(self) -> Array:
        """[block, filter, element of a patch]"""
        layer = self.layer
        return self.blocked(layer.weights.reshape(layer.filters, -1)[:, self.patches.order()])


def tiled(tiles: Callable[[L, Hardware], Iterator[Tile]]) -> Generator:
    """A generator of kernels, from one of tiles. It adds the choices that all tiles share."""

    def generate(layer: L, hardware: Hardware) -> Iterator[Candidate]:
        for form in _forms(layer):
            for tile in tiles(form, hardware):
                if tile.pixels > layer.window.positions:
                    continue
                for nest in _nests(form, tile, hardware):
                    candidate = nest.candidate(layer, hardware)
                    is_least = tile.pixels == 1 and not nest.is_staged
                    if is_least or candidate.scratch_bytes <= (hardware.ram_bytes or math.inf):
                        yield candidate

    return generate


def _forms(layer: L) -> Iterator[L]:
    # Depthwise layers have better kernels, unless their channels are too few to fill them.
    if not suits_rows(layer):
        yield layer
    if isinstance(layer, Conv) and 1 < layer.groups <= 4:
        yield _ungrouped(layer)


def _nests(layer: Weighted, tile: Tile, hardware: Hardware) -> Iterator["_Nest"]:
    """With a share of the filters in the outer loop, each is read from flash only once."""
    ways = [(1, False)]
    if hardware.flash_wait_states and layer.window.positions > tile.pixels:
        divisors = [n for n in _PASSES if layer.groups == 1 and layer.filters % (2 * n) == 0]
        ways += [(n, False) for n in divisors if layer.weights.nbytes / n <= hardware.cache_bytes]
        ways += [(n, True) for n in (1, *divisors) if n == 1 or layer.filters >= 8 * n]
    for passes, is_staged in ways:
        for share in tile.shares if tile.unroll else (1,):
            yield _Nest(tile, share, passes, is_staged)


@dataclass(frozen=True)
class _Nest:
    """The loops around a tile."""

    tile: Tile
    share: float  # of the tile's usual unrolling
    passes: int
    is_staged: bool  # each pass first copies its weights to RAM

    def candidate(self, given: Weighted, hardware: Hardware) -> Candidate:
        """The tile's layer is some form of the `given` one."""
        tile, layer = self.tile, self.tile.layer
        is_ungrouped = given.groups > layer.groups
        method = f"{tile.key}-ungrouped" if is_ungrouped else tile.key
        key = schedule_key(
            f"{method}-staged" if self.is_staged else method,
            pixels=tile.pixels,
            filters=tile.block,
            passes=self.passes,
            unroll=self.share,
        )
        words = {
            f"{tile.method}, {tile.pixels} pixel(s) by {tile.block} filter(s)": True,
            "ungrouped": is_ungrouped,
            f"in {self.passes} passes": self.passes > 1,
            f"{self.share:g} times the unrolling": self.share != 1,
            "weights in RAM": self.is_staged,
        }
        # In several passes, the output cannot grow over the input.
        forgone = layer.window.positions * min(layer.window.channels, layer.filters)
        stage = self._weight_bytes // self.passes if self.is_staged else 0
        work, waits = self._cycles(hardware)
        return Candidate(
            key,
            lambda: self._kernel(", ".join(filter(words.get, words)), given.multiply_adds),
            work + waits,
            tile.scratch_bytes + stage + (forgone if self.passes > 1 else 0),
            waits,
        )

    @property
    def _weight_bytes(self) -> int:
        layer = self.tile.layer
        return layer.weights.nbytes + _CONSTANT_BYTES * layer.filters

    def _cycles(self, hardware: Hardware) -> tuple[float, float]:
        """Of work, and of waiting for weights."""
        tile, patches, layer = self.tile, self.tile.patches, self.tile.layer
        parts, tiles = layer.groups * self.passes, -(-layer.window.positions // tile.pixels)
        block, code = tile.block_cycles(hardware), 0
        if tile.unroll:
            is_tight = (hardware.flash_bytes or math.inf) <= _SMALL_FLASH
            worth = 0.5 if is_tight else 1  # the most unrolling that pays for its flash
            block += tile.turn_cycles(hardware, int(tile.unroll * min(self.share, worth)))
            block *= 1 + 0.001 * (self.share > worth)
            code = tile.loop_bytes(int(tile.unroll * self.share))
            block += code_waits(hardware, code, block)
        sums = tile.blocks_in(layer.filters // parts) * block
        gathering = 0 if patches.is_in_place else tile.pixels * (20 + patches.length)
        code += patches.code_bytes  # each tile fetches it all again, if it is too much to cache
        fetching = code_waits(hardware, code, code / 6)
        work = hardware.flash_cycles(code) + parts * tiles * (
            CALL_CYCLES + gathering + fetching + sums
        )
        if self.is_staged:
            nbytes = self._weight_bytes
            return work + copy_cycles(hardware, nbytes), hardware.flash_cycles(nbytes)
        waits = self.passes * data_waits(hardware, self._weight_bytes / self.passes, tiles)
        return work, waits + bus_waits(hardware, parts * tiles * sums)

    def _kernel(self, method: str, multiply_adds: int) -> Kernel:
        k, tile = KernelBuilder(), self.tile.in_passes(self.passes)
        tile.unroll = int(tile.unroll * self.share)
        layer, pixels, packed = tile.layer, tile.pixels, tile.packed()
        (source, result), positions = image_tensors(k, layer), layer.window.positions
        weights, size = Place(k.constant("weights", packed)), packed.size // layer.parts
        with k.loop("pass", layer.passes) as turn:
            weights += turn * size
            if self.is_staged:
                stage = Place(k.scratch("stage", str(weights.buffer.dtype), layer.groups * size))
                mover = tile.patches.mover.for_multiples(size * stage.itemsize)
                mover.copy(k, stage, weights, layer.groups * size)
                weights = stage
            with k.loop("tile", -(-positions // pixels)) as index:
                first = index * pixels
                if positions % pixels:  # the last tile steps back, to be whole
                    first = tirx.min(first, positions - pixels)
                first = k.let("first", first)
                with k.loop("group", layer.groups) as group:
                    part, patches = turn + group, tile.patches.gather(k, source, first, group)
                    output = result + first * layer.output_step + part * layer.group_filters
                    tile.emit(k, patches, weights + group * size, output, part)
        return k.finish("conv", method, multiply_adds)


def split_loop(steps: int, most: int) -> tuple[int, int, int]:
    """Steps before a loop (one at least), its turns, and the steps in each (`most` at most)."""
    most = max(most, 1)
    if steps <= 2 * most:
        return steps, 0, 0
    rest = steps - 1
    unroll = min(range(most, most // 2, -1), key=lambda unroll: rest % unroll + rest // unroll)
    return 1 + rest % unroll, rest // unroll, unroll


def _ungrouped(layer: L) -> L:
    """With few groups, multiplying by zeros can be faster than skipping them."""
    group_of_filter = np.arange(layer.filters) // layer.group_filters
    group_of_channel = np.arange(layer.window.channels) // layer.weights.shape[-1]
    connected = group_of_filter[:, None, None, None] == group_of_channel
    return replace(layer, weights=np.tile(layer.weights, layer.groups) * connected)
