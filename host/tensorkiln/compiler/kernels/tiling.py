"""Convolution as a matrix product: a tile of a few patches is gathered, then meets every filter."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.layers import Conv, Weighted
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.cost import (
    CALL_CYCLES,
    TURN_CYCLES,
    cached_constants,
    code_waits,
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

L = TypeVar("L", bound=Weighted)


class Tile(ABC):
    """Applies one group's filters to the patches, `block` filters at a time."""

    key: str  # of its method
    method: str  # the same for people

    def __init__(self, patches: Patches, block: int, unroll: int) -> None:
        """`unroll` bounds the instructions in the innermost loop."""
        self.patches, self.pixels, self.block, self.unroll = patches, patches.pixels, block, unroll
        self.blocks = -(-patches.layer.group_filters // block)

    @abstractmethod
    def block_cycles(self, hardware: Hardware) -> float:
        """Roughly, for one block on one tile."""

    @abstractmethod
    def emit(self, k: KernelBuilder, patches: Place, output: Place, group: Expr) -> None:
        """`output` is the group's first element in the tile's first pixel."""

    @property
    def scratch_bytes(self) -> int:
        return self.patches.nbytes

    def blocked(self, values: Array) -> Array:
        """[filter, ...] as [block of any group, filter in it, ...], filled up with zeros."""
        layer, rest = self.patches.layer, values.shape[1:]
        padded = np.zeros((layer.parts, self.blocks * self.block, *rest), values.dtype)
        padded[:, : layer.group_filters] = values.reshape(layer.parts, layer.group_filters, *rest)
        return padded.reshape(layer.parts * self.blocks, self.block, *rest)

    def weights(self) -> Array:
        """[block, filter, element of a patch]"""
        layer = self.patches.layer
        return self.blocked(layer.weights.reshape(layer.filters, -1)[:, self.patches.order()])


def tiled(tiles: Callable[[L, Hardware], Iterator[Tile]]) -> Generator:
    """A generator of kernels, from one of tiles. It adds the choices that all tiles share."""

    def generate(layer: L, hardware: Hardware) -> Iterator[Candidate]:
        for form in _forms(layer, hardware):
            for tile in tiles(form, hardware):
                fits = tile.scratch_bytes <= (hardware.ram_bytes or math.inf) or tile.pixels == 1
                if fits and tile.pixels <= layer.window.positions:
                    for share in (1, 0.5, 0.25, 2) if tile.unroll else (1,):
                        yield _candidate(tile, share, layer, hardware)

    return generate


def _forms(layer: L, hardware: Hardware) -> Iterator[L]:
    # Depthwise layers have better kernels, unless their channels are too few to fill them.
    if not suits_rows(layer):
        yield layer
    if isinstance(layer, Conv) and 1 < layer.groups <= 4:
        yield _ungrouped(layer)
    # With the filters in the outer loop, each share of them is read from flash only once.
    if layer.groups == 1 < layer.window.positions and hardware.flash_wait_states:
        for passes in (2, 4, 8, 16):
            is_cached = layer.weights.nbytes / passes <= cached_constants(hardware)
            if layer.filters % (4 * passes) == 0 and is_cached:
                yield replace(layer, passes=passes)
                return


def _candidate(tile: Tile, share: float, given: Weighted, hardware: Hardware) -> Candidate:
    """`share` scales the tile's unrolling. The tile's layer is some form of the `given` one."""
    layer, patches = tile.patches.layer, tile.patches
    tile, usual = copy.copy(tile), tile.unroll
    tile.unroll = int(usual * share)
    sums = tile.blocks * tile.block_cycles(hardware)
    if usual:
        is_tight = (hardware.flash_bytes or math.inf) <= _SMALL_FLASH
        worth = 0.5 if is_tight else 1  # the most unrolling that pays for its flash
        sums *= 1 + TURN_CYCLES / (usual * min(share, worth)) + 0.001 * (share > worth)
        sums += code_waits(hardware, 8 * tile.unroll, sums)  # a loop and what leads into it
    gathering = 0 if patches.is_in_place else tile.pixels * (20 + patches.length)
    tiles = -(-layer.window.positions // tile.pixels)
    waiting = data_waits(hardware, layer.weights.nbytes / layer.parts, tiles)
    is_ungrouped = given.groups > layer.groups
    method = f"{tile.key}-ungrouped" if is_ungrouped else tile.key
    choices = {"passes": layer.passes, "unroll": share}
    words = {
        f"{tile.method}, {tile.pixels} pixel(s) by {tile.block} filter(s)": True,
        "ungrouped": is_ungrouped,
        f"in {layer.passes} passes": layer.passes > 1,
        f"{share:g} times the unrolling": share != 1,
    }
    # In several passes, the output cannot grow over the input.
    forgone = layer.window.positions * min(layer.window.channels, layer.filters)
    return Candidate(
        schedule_key(method, pixels=tile.pixels, filters=tile.block, **choices),
        lambda: _kernel(tile, ", ".join(filter(words.get, words)), given.multiply_adds),
        layer.parts * (tiles * (CALL_CYCLES + gathering + sums) + waiting),
        tile.scratch_bytes + (forgone if layer.passes > 1 else 0),
        layer.parts * waiting,
    )


def _kernel(tile: Tile, method: str, multiply_adds: int) -> Kernel:
    k, layer, pixels = KernelBuilder(), tile.patches.layer, tile.pixels
    source, result = image_tensors(k, layer)
    positions = layer.window.positions
    with k.loop("pass", layer.passes) as turn, k.loop("tile", -(-positions // pixels)) as index:
        first = index * pixels
        if positions % pixels:  # the last tile steps back, to be whole
            first = tirx.min(first, positions - pixels)
        first = k.let("first", first)
        with k.loop("group", layer.groups) as group:
            part = turn + group
            output = result + first * layer.output_step + part * layer.group_filters
            tile.emit(k, tile.patches.gather(k, source, first, group), output, part)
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
