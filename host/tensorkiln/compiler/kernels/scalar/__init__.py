"""Kernels for cores without SIMD. Their C needs no intrinsics, so they build for any core."""

from tensorkiln.compiler.ir.window_layers import Conv, FloatConv
from tensorkiln.compiler.kernels.family import Family
from tensorkiln.compiler.kernels.movers import BlockMover, Mover
from tensorkiln.compiler.kernels.nests import tiled
from tensorkiln.compiler.kernels.portable import PORTABLE
from tensorkiln.compiler.kernels.portable.conv import plain_tiles
from tensorkiln.compiler.kernels.portable.depthwise import depthwise
from tensorkiln.compiler.kernels.scalar.products import (
    Products,
    Rv32Products,
    Thumb1Products,
    Thumb2Products,
)
from tensorkiln.compiler.kernels.scalar.tile import tiles


def _family(products: type[Products], mover: Mover, taken: int) -> Family:
    in_c = [depthwise(mover), tiled(plain_tiles(mover, taken))]
    plain = Family({Conv: in_c, FloatConv: in_c}, PORTABLE, mover=mover)
    return Family({Conv: [tiled(tiles(products, mover))]}, plain, mover=mover)


THUMB1 = _family(Thumb1Products, BlockMover(needs_alignment=True), taken=6)
THUMB2 = _family(Thumb2Products, BlockMover(), taken=3)
RV32 = _family(Rv32Products, BlockMover(needs_alignment=True), taken=6)
