"""Convolution as a matrix product: a tile of a few patches is gathered, then meets every filter."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
from tvm import tirx

from tensorkiln.compiler.importers.graph import Expr
from tensorkiln.compiler.importers.layers import Conv, Weighted
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.columns import Columns
from tensorkiln.compiler.kernels.family import Generator
from tensorkiln.compiler.kernels.program import Candidate, Kernel
from tensorkiln.compiler.kernels.rows import suits_rows
from tensorkiln.compiler.kernels.windows import image_tensors
from tensorkiln.hardware import Hardware
from tensorkiln.tensors import Array

_SMALL_FLASH = 2**16
_TURN_CYCLES = 4

L = TypeVar("L", bound=Weighted)


class Tile(ABC):
    """Applies one group's filters to the columns, `block` filters at a time."""

    method: str

    def __init__(self, columns: Columns, block: int, unroll: int) -> None:
        """`unroll` bounds the instructions in the innermost loop."""
        self.columns, self.pixels, self.block, self.unroll = columns, columns.pixels, block, unroll
        self.blocks = -(-columns.layer.group_filters // block)

    @abstractmethod
    def block_cycles(self) -> float:
        """Roughly, for one block on one tile."""

    @abstractmethod
    def emit(self, k: KernelBuilder, columns: Place, output: Place, group: Expr) -> None:
        """`output` is the group's first element in the tile's first pixel."""

    @property
    def scratch_bytes(self) -> int:
        return self.columns.nbytes

    def blocked(self, values: Array) -> Array:
        """[filter, ...] as [block of any group, filter in it, ...], filled up with zeros."""
        layer, rest = self.columns.layer, values.shape[1:]
        padded = np.zeros((layer.parts, self.blocks * self.block, *rest), values.dtype)
        padded[:, : layer.group_filters] = values.reshape(layer.parts, layer.group_filters, *rest)
        return padded.reshape(layer.parts * self.blocks, self.block, *rest)

    def weights(self) -> Array:
        """[block, filter, element of a column]"""
        layer = self.columns.layer
        return self.blocked(layer.weights.reshape(layer.filters, -1)[:, self.columns.order()])


def tiled(tiles: Callable[[L, Hardware], Iterator[Tile]]) -> Generator:
    """A generator of kernels, from one of tiles. It adds the choices that all tiles share."""

    def generate(layer: L, hardware: Hardware) -> Iterator[Candidate]:
        for suffix, form in _forms(layer, hardware).items():
            for tile in tiles(form, hardware):
                fits = tile.scratch_bytes <= (hardware.ram_bytes or math.inf) or tile.pixels == 1
                if fits and tile.pixels <= layer.window.positions:
                    for share in (1, 0.5, 0.25, 2) if tile.unroll else (1,):
                        yield _candidate(tile, share, suffix, layer.multiply_adds, hardware)

    return generate


def _forms(layer: L, hardware: Hardware) -> dict[str, L]:
    # Depthwise layers have better kernels, unless their channels are too few to fill them.
    forms = {} if suits_rows(layer) else {"": layer}
    if isinstance(layer, Conv) and 1 < layer.groups <= 4:
        forms[", ungrouped"] = _ungrouped(layer)
    # With the filters in the outer loop, each share of them is read from flash only once.
    if layer.groups == 1 < layer.window.positions and hardware.flash_wait_states:
        for passes in (2, 4, 8, 16):
            is_cached = layer.weights.nbytes / passes <= hardware.cache_bytes / 2
            if layer.filters % (4 * passes) == 0 and is_cached:
                return forms | {f", in {passes} passes": replace(layer, passes=passes)}
    return forms


def _candidate(
    tile: Tile, share: float, suffix: str, multiply_adds: int, hardware: Hardware
) -> Candidate:
    """`share` scales the tile's unrolling."""
    layer, columns = tile.columns.layer, tile.columns
    tile, usual = copy.copy(tile), tile.unroll
    tile.unroll = int(usual * share)
    sums = tile.blocks * tile.block_cycles()
    if usual:
        is_tight = (hardware.flash_bytes or math.inf) <= _SMALL_FLASH
        worth = 0.5 if is_tight else 1  # the most unrolling that pays for its flash
        sums *= 1 + _TURN_CYCLES / (usual * min(share, worth)) + 0.001 * (share > worth)
        if 8 * tile.unroll > hardware.cache_bytes:  # a loop and what leads into it, at 4 bytes each
            sums += hardware.flash_cycles(4 * sums)
    weights = layer.weights.nbytes / layer.parts
    waiting = hardware.flash_cycles(weights) * (weights > hardware.cache_bytes / 2)
    gathering = 0 if columns.is_in_place else tile.pixels * (20 + columns.length)
    tiles = -(-layer.window.positions // tile.pixels) * layer.parts
    schedule = f"{tile.method}, {tile.pixels} pixel(s) by {tile.block} filter(s){suffix}"
    schedule += f", {share:g} times the unrolling" * (share != 1)
    # In several passes, the output cannot grow over the input.
    forgone = (
        layer.window.positions * min(layer.window.channels, layer.filters) * (layer.passes > 1)
    )
    return Candidate(
        schedule,
        lambda: _kernel(tile, schedule, multiply_adds),
        tiles * (30 + gathering + sums + waiting),
        tile.scratch_bytes + forgone,
    )


def _kernel(tile: Tile, method: str, multiply_adds: int) -> Kernel:
    k, layer, pixels = KernelBuilder(), tile.columns.layer, tile.pixels
    source, result = image_tensors(k, layer)
    positions, (pixel_step, filter_step) = layer.window.positions, output_steps(layer)
    with k.loop("pass", layer.passes) as turn, k.loop("tile", -(-positions // pixels)) as index:
        first = index * pixels
        if positions % pixels:  # the last tile steps back, to be whole
            first = tirx.min(first, positions - pixels)
        first = k.let("first", first)
        with k.loop("group", layer.groups) as group:
            part = turn + group
            output = result + first * pixel_step + part * (layer.group_filters * filter_step)
            tile.emit(k, tile.columns.gather(k, source, first, group), output, part)
    return k.finish("conv", method, multiply_adds)


def output_steps(layer: Weighted) -> tuple[int, int]:
    """From one pixel to the next, and from one filter to the next."""
    return (1, layer.window.positions) if layer.is_planar else (layer.output_step, 1)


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
