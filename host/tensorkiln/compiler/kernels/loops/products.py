"""A product of two activations on a convolution's tile: the device packs one side as weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.fixed_point import BARE_SUMS
from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.matrix_layers import Product
from tensorkiln.compiler.ir.window_layers import Conv, FloatConv, Weighted
from tensorkiln.compiler.ir.windows import Window
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.portable.conv import SummingTile
from tensorkiln.compiler.kernels.portable.elementwise import inlined
from tensorkiln.compiler.kernels.program import Candidate, Kernel, schedule_key
from tensorkiln.compiler.kernels.selection.estimates import estimated
from tensorkiln.compiler.kernels.selection.family import Generator
from tensorkiln.machine import Machine


def on_tiles(dtype: str, tiles: Callable[[Any, Machine], Iterator[SummingTile]]) -> Generator:
    def generate(layer: Product, machine: Machine) -> Iterator[Candidate]:
        dense = replace(_as_dense(layer), is_updatable=layer.is_updatable)
        for tile in tiles(dense, machine) if layer.dtype == dtype else ():
            if tile.pixels <= layer.rows:
                key = schedule_key(tile.key, rows=tile.pixels, columns=tile.block)
                scratch = tile.scratch_bytes + tile.layer.weights.nbytes
                yield estimated(key, partial(_kernel, layer, tile), machine, scratch)

    return generate


def _as_dense(layer: Product) -> Weighted:
    """Only its shape counts. Codes less their zero point take int16."""
    window, shape = Window.dense(layer.rows, layer.depth), (layer.columns, 1, 1, layer.depth)
    if layer.dtype == "float32":
        return FloatConv(window, np.zeros(shape, np.float32), np.zeros(layer.columns, np.float32))
    zeros = np.zeros(layer.columns, np.int64)
    return Conv(window, np.zeros(shape, np.int16), zeros, zeros, zeros, 0, BARE_SUMS)


def _kernel(layer: Product, tile: SummingTile) -> Kernel:
    k, rows, columns, depth = KernelBuilder(), layer.rows, layer.columns, layer.depth
    a, b, output = k.tensors(layer)
    finish, dtype = inlined(k, layer.finish, layer.is_updatable), tile.layer.weights.dtype
    weights = Place(k.scratch("weights", dtype.name, tile.packed().nbytes // dtype.itemsize))
    has_bias = layer.zero_points[0] != 0
    bias = Place(k.scratch("bias", "int32", tile.blocks * tile.block)) if has_bias else None

    def for_column(column: Expr) -> Callable[[Expr], Expr]:
        if not bias:
            return finish
        offset = k.let("offset", bias[column])
        return lambda total: finish(k.let("total", total + offset))

    with k.loop("item", layer.batch) as item:
        _pack(k, layer, tile, b + item * columns * depth, weights, bias)
        with k.loop("tile", -(-rows // tile.pixels)) as index:
            first = k.let("first", tirx.min(index * tile.pixels, rows - tile.pixels))
            patches = tile.patches.gather(k, a + item * rows * depth, first, 0)
            tile.emit_with(
                k, patches, weights, output + (item * rows + first) * columns, for_column
            )
    method = f"{tile.method}, {tile.pixels} row(s) by {tile.block} column(s)"
    return k.finish("product", method, layer.multiply_adds)


def _pack(
    k: KernelBuilder, layer: Product, tile: SummingTile, b: Place, to: Place, bias: Place | None
) -> None:
    """The bias makes up for the other side's zero point. The last column fills up its block."""
    lanes, (a_zero, b_zero) = tile.lanes, layer.zero_points
    steps = np.argsort(tile.patches.order())
    offsets = steps // lanes * lanes * tile.block + steps % lanes
    is_regular = np.array_equal(offsets, np.arange(layer.depth) * tile.block)
    table = None if is_regular else k.constant("places", offsets.astype(np.int32))
    block_size = -(-layer.depth // lanes) * lanes * tile.block
    with k.loop("block", tile.blocks) as block, k.loop("member", tile.block) as member:
        column = k.let("column", block * tile.block + member)
        source = b + k.let("start", tirx.min(column, layer.columns - 1) * layer.depth)
        total = k.variable("sum", 0) if bias else None
        with k.loop("d", layer.depth) as d:
            value = k.let("value", wide(source[d]) - b_zero if layer.dtype == "int8" else source[d])
            offset = d * tile.block if table is None else table[d]
            k.put(to + block * block_size + member * lanes + offset, value)
            if total is not None:
                k.store(total, 0, total[0] + value)
        if bias and total is not None:
            k.put(bias + column, total[0] * -a_zero)
