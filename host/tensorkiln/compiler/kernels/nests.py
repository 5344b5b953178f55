"""The loops around a tile, and the choices in them that all tiles share."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.layers import Pad
from tensorkiln.compiler.ir.window_layers import Conv, Weighted
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.cost import (
    CALL_CYCLES,
    bus_waits,
    cached_constants,
    code_waits,
    copy_cycles,
    data_waits,
)
from tensorkiln.compiler.kernels.family import Generator
from tensorkiln.compiler.kernels.moves import emit_pad
from tensorkiln.compiler.kernels.nibbles import EXPAND, compressed
from tensorkiln.compiler.kernels.program import Candidate, Kernel, schedule_key
from tensorkiln.compiler.kernels.rows import suits_rows
from tensorkiln.compiler.kernels.tiling import Tile
from tensorkiln.compiler.kernels.windows import image_tensors
from tensorkiln.hardware import Hardware

_SMALL_FLASH = 2**16
_PROMISING_TILES = 2  # of one generator, which get every choice
_PASSES = (2, 3, 4, 6, 8, 16)
_CONSTANT_BYTES = 16  # for each filter, beside its weights

L = TypeVar("L", bound=Weighted)


def tiled(tiles: Callable[[L, Hardware], Iterator[Tile]]) -> Generator:
    """A generator of kernels, from one of tiles. It adds the choices that all tiles share."""

    def generate(layer: L, hardware: Hardware) -> Iterator[Candidate]:
        passes, layer = layer.passes, replace(layer, passes=1)
        for form in _forms(layer):
            usable = [t for t in tiles(form, hardware) if t.pixels <= layer.window.positions]
            usable.sort(key=lambda tile: _Nest(tile).cycles(hardware.without_wait_states())[0])
            for rank, tile in enumerate(usable):
                is_promising = rank < _PROMISING_TILES
                if not is_promising and form.window != layer.window:
                    break
                ways: list[tuple[Any, ...]] = [(1, False)]
                ways += _ways_past_flash(tile, hardware) if is_promising else ()
                if layer.is_packed:  # they are expanded as they are staged
                    ways = [
                        (n, True) for n in _divisors(form, (256, 128, 64, 32, *_PASSES[::-1], 1))
                    ]
                if passes > 1:  # the layer asks for short calls
                    ways = [(passes, True)]
                    ways += [] if layer.is_packed else [(passes, False), (passes, False, True)]
                for way, share in itertools.product(ways, tile.shares if tile.unroll else (1,)):
                    candidate = _Nest(tile, share, *way).candidate(layer, hardware)
                    is_least = tile.pixels == 1 and form is layer and way == ways[0]
                    if is_least or candidate.scratch_bytes <= (hardware.ram_bytes or math.inf):
                        yield candidate

    return generate


def _forms(layer: L) -> Iterator[L]:
    # Depthwise layers have better kernels, unless their channels are too few to fill them.
    if not suits_rows(layer):
        yield layer
        if layer.window.is_padded:
            yield replace(layer, window=layer.window.with_padding_inside())
    if isinstance(layer, Conv) and 1 < layer.groups <= 4:
        yield _ungrouped(layer)


def _divisors(layer: Weighted, passes: Sequence[int]) -> list[int]:
    """Those that leave each pass whole pairs of filters."""
    return [n for n in passes if n == 1 or (layer.groups == 1 and layer.filters % (2 * n) == 0)]


def _ways_past_flash(tile: Tile, hardware: Hardware) -> Iterator[tuple[int, bool]]:
    """Passes, and whether each is staged. Either way, a weight is read from flash only once."""
    layer = tile.layer
    if hardware.flash_wait_states and layer.window.positions > tile.pixels:
        divisors = _divisors(layer, _PASSES)
        cached = [n for n in divisors if layer.weights.nbytes / n <= cached_constants(hardware)]
        yield from ((n, False) for n in cached[:2])
        yield from ((n, True) for n in (1, *divisors) if n == 1 or layer.filters >= 8 * n)


@dataclass(frozen=True)
class _Nest:
    """The loops around a tile."""

    tile: Tile
    share: float = 1  # of the tile's usual unrolling
    passes: int = 1
    is_staged: bool = False  # each pass first copies its weights to RAM
    is_inner: bool = False  # each tile is gathered once, and then gets all the passes

    def candidate(self, given: Weighted, hardware: Hardware) -> Candidate:
        """The tile's layer is some form of the `given` one."""
        tile, layer = self.tile, self.tile.layer
        is_ungrouped, pad = given.groups > layer.groups, _padding(given, layer)
        traits = {"ungrouped": is_ungrouped, "padded": pad, "staged": self.is_staged}
        traits["inner"] = self.is_inner
        key = schedule_key(
            "-".join([tile.key, *filter(traits.get, traits)]),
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
            "padded first": pad,
            "weights in RAM": self.is_staged,
        }
        # In several passes, the output cannot grow over the input.
        forgone = layer.window.positions * min(layer.window.channels, layer.filters)
        stage = self._weight_bytes // self.passes if self.is_staged else 0
        work, waits = self.cycles(hardware)
        if pad:
            forgone, image = 0, pad.results[0]
            stage += image.nbytes
            work += 20 * math.prod(image.shape[:2]) + 2 * copy_cycles(hardware, image.nbytes)
        return Candidate(
            key,
            lambda: self._kernel(", ".join(filter(words.get, words)), given, pad),
            work + waits,
            tile.scratch_bytes + stage + (forgone if self.passes > 1 and not self.is_inner else 0),
            waits,
        )

    @property
    def _weight_bytes(self) -> int:
        layer = self.tile.layer
        return int(layer.weights.nbytes + _CONSTANT_BYTES * layer.filters)

    def cycles(self, hardware: Hardware) -> tuple[float, float]:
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
        gathering = tile.pixels * patches.cycles / (self.passes if self.is_inner else 1)
        code += patches.code_bytes  # each tile fetches it all again, if it is too much to cache
        fetching = code_waits(hardware, code, code / 6)
        work = hardware.flash_cycles(code) + parts * tiles * (
            CALL_CYCLES + gathering + fetching + sums
        )
        if self.is_staged:
            nbytes = self._weight_bytes
            return work + copy_cycles(hardware, nbytes), hardware.flash_cycles(nbytes)
        outer = 1 if self.is_inner else self.passes
        waits = outer * data_waits(hardware, self._weight_bytes / outer, tiles)
        return work, waits + bus_waits(hardware, parts * tiles * sums)

    def _kernel(self, method: str, given: Weighted, pad: Pad | None) -> Kernel:
        k, tile = KernelBuilder(), self.tile.in_passes(self.passes)
        tile.unroll = int(tile.unroll * self.share)
        layer, pixels, packed = tile.layer, tile.pixels, tile.packed()
        (source, result), positions = image_tensors(k, given), layer.window.positions
        if pad:
            image = Place(k.scratch("padded", pad.dtype, pad.results[0].count))
            emit_pad(k, pad, tile.patches.mover, source, image)
            source = image
        size = packed.size // layer.parts
        if layer.is_packed:
            packed = compressed(np.ascontiguousarray(packed).view(np.int8).reshape(self.passes, -1))
        weights = Place(k.constant("weights", packed))
        outer, inner = (1, layer.passes) if self.is_inner else (layer.passes, 1)
        with k.loop("pass", outer) as turn:
            weights += turn * (packed.size // self.passes)
            if self.is_staged:
                weights = _staged(k, tile, weights, layer.groups * size)
            with k.loop("tile", -(-positions // pixels)) as index:
                first = index * pixels
                if positions % pixels:  # the last tile steps back, to be whole
                    first = tirx.min(first, positions - pixels)
                first = k.let("first", first)
                with k.loop("group", layer.groups) as group:
                    patches = tile.patches.gather(k, source, first, group)
                    with k.loop("pass", inner) as later:
                        part = turn + group + later
                        output = result + first * layer.output_step + part * layer.group_filters
                        tile.emit(k, patches, weights + (group + later) * size, output, part)
        return k.finish("conv", method, given.multiply_adds)


def _staged(k: KernelBuilder, tile: Tile, weights: Place, count: int) -> Place:
    if not tile.layer.is_packed:
        stage = Place(k.scratch("stage", str(weights.buffer.dtype), count))
        tile.patches.mover.for_multiples(count * stage.itemsize).copy(k, stage, weights, count)
        return stage
    dtype = tile.packed().dtype
    words = -(-count * dtype.itemsize // 4)
    stage = Place(k.scratch("stage", dtype.name, 4 * words // dtype.itemsize))
    k.call(EXPAND, weights.pointer(), stage.pointer(), words)
    return stage


def _padding(given: Weighted, form: Weighted) -> Pad | None:
    """What makes the form's input from the given one, if they differ."""
    window = given.window
    if window == form.window:
        return None
    axes = window.rows, window.columns
    shape = window.batch, *(axis.size for axis in axes), window.channels
    widths = (0, 0), *((axis.padding, axis.padding_after) for axis in axes), (0, 0)
    return Pad(given.dtypes[0], shape, widths, given.padding)


def _ungrouped(layer: L) -> L:
    """With few groups, multiplying by zeros can be faster than skipping them."""
    group_of_filter = np.arange(layer.filters) // layer.group_filters
    group_of_channel = np.arange(layer.window.channels) // layer.weights.shape[-1]
    connected = group_of_filter[:, None, None, None] == group_of_channel
    return replace(layer, weights=np.tile(layer.weights, layer.groups) * connected)
