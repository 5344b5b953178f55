"""Kernels for cores without SIMD. Each routine has a fallback in C, so they build for any core."""

from tensorkiln.compiler.ir.window_layers import Conv, FloatConv
from tensorkiln.compiler.kernels.family import Family
from tensorkiln.compiler.kernels.movers import BlockMover, Mover
from tensorkiln.compiler.kernels.nests import tiled
from tensorkiln.compiler.kernels.portable import PORTABLE
from tensorkiln.compiler.kernels.portable.conv import plain_tiles
from tensorkiln.compiler.kernels.portable.depthwise import depthwise
from tensorkiln.compiler.kernels.scalar.machines import CortexM0, CortexM3, Machine, Rv32
from tensorkiln.compiler.kernels.scalar.tile import tiles


def _family(machine: type[Machine], mover: Mover, taken: int, pixels: int) -> Family:
    rows, plain = depthwise(mover, pixels), tiled(plain_tiles(mover, taken))
    return Family(
        {Conv: [rows, tiled(tiles(machine, mover)), plain], FloatConv: [rows, plain]},
        PORTABLE,
        mover=mover,
    )


THUMB1 = _family(CortexM0, BlockMover(needs_alignment=True), taken=6, pixels=2)
THUMB2 = _family(CortexM3, BlockMover(), taken=3, pixels=4)
RV32 = _family(Rv32, BlockMover(needs_alignment=True), taken=6, pixels=2)
