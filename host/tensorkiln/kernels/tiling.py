"""Convolution as a matrix product: a tile of a few patches is gathered, then meets every filter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
from tvm import tirx

from tensorkiln.frontend.graph import Expr
from tensorkiln.frontend.layers import Conv, Weighted
from tensorkiln.kernels.builder import KernelBuilder, Place
from tensorkiln.kernels.columns import Columns
from tensorkiln.kernels.program import Candidate, Kernel
from tensorkiln.kernels.rows import suits_rows
from tensorkiln.kernels.windows import image_tensors
from tensorkiln.tensors import Array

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
        padded = np.zeros((layer.groups, self.blocks * self.block, *rest), values.dtype)
        padded[:, : layer.group_filters] = values.reshape(layer.groups, layer.group_filters, *rest)
        return padded.reshape(layer.groups * self.blocks, self.block, *rest)

    def weights(self) -> Array:
        """[block, filter, element of a column]"""
        layer = self.columns.layer
        return self.blocked(layer.weights.reshape(layer.filters, -1)[:, self.columns.order()])


def tiled(tiles: Callable[[L], Iterator[Tile]]) -> Callable[[L], Iterator[Candidate]]:
    """A generator of kernels, from one of tiles."""

    def generate(layer: L) -> Iterator[Candidate]:
        # Depthwise layers have better kernels, unless their channels are too few to fill them.
        forms = {} if suits_rows(layer) else {"": layer}
        if isinstance(layer, Conv) and 1 < layer.groups <= 4:
            forms[", ungrouped"] = _ungrouped(layer)
        for suffix, form in forms.items():
            for tile in tiles(form):
                if tile.pixels <= layer.window.positions:
                    yield _candidate(tile, suffix, layer.multiply_adds)

    return generate


def _candidate(tile: Tile, suffix: str, multiply_adds: int) -> Candidate:
    layer, columns = tile.columns.layer, tile.columns
    gathering = 0 if columns.is_in_place else tile.pixels * (20 + columns.length)
    each = 30 + gathering + tile.blocks * tile.block_cycles()
    schedule = f"{tile.method}, {tile.pixels} pixel(s) by {tile.block} filter(s){suffix}"
    return Candidate(
        schedule,
        lambda: _kernel(tile, schedule, multiply_adds),
        -(-layer.window.positions // tile.pixels) * layer.groups * each,
        tile.scratch_bytes,
    )


def _kernel(tile: Tile, method: str, multiply_adds: int) -> Kernel:
    k, layer, pixels = KernelBuilder(), tile.columns.layer, tile.pixels
    source, result = image_tensors(k, layer)
    positions = layer.window.positions
    with k.loop("tile", -(-positions // pixels)) as index:
        first = index * pixels
        if positions % pixels:  # the last tile steps back, to be whole
            first = tirx.min(first, positions - pixels)
        first = k.let("first", first)
        with k.loop("group", layer.groups) as group:
            pixel_step, filter_step = output_steps(layer)
            output = result + first * pixel_step + group * (layer.group_filters * filter_step)
            tile.emit(k, tile.columns.gather(k, source, first, group), output, group)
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
