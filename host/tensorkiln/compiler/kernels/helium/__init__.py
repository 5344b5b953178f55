"""Kernels for Arm's vector extension."""

from tensorkiln.compiler.ir.layers import RescaledAdd, TabledAdd
from tensorkiln.compiler.ir.matrix_layers import Product
from tensorkiln.compiler.ir.window_layers import Conv, FloatConv, Pool
from tensorkiln.compiler.kernels.dsp import DSP
from tensorkiln.compiler.kernels.helium import floats, tile
from tensorkiln.compiler.kernels.helium.add import add, rescaled_add
from tensorkiln.compiler.kernels.helium.depthwise import depthwise
from tensorkiln.compiler.kernels.helium.pool import LARGEST, SUMS
from tensorkiln.compiler.kernels.helium.vectors import VECTORS
from tensorkiln.compiler.kernels.loops.nests import tiled
from tensorkiln.compiler.kernels.loops.products import on_tiles
from tensorkiln.compiler.kernels.portable.pool import lane_pool
from tensorkiln.compiler.kernels.selection.family import Family

HELIUM = Family(
    {
        Conv: [depthwise, tiled(tile.tiles)],
        FloatConv: [tiled(floats.tiles)],
        Pool: [lane_pool("max", 16, LARGEST), lane_pool("average", 8, SUMS)],
        RescaledAdd: [rescaled_add],
        Product: [on_tiles("float32", floats.tiles)],
        TabledAdd: [add],
    },
    fallback=DSP,
    simd_bytes=16,
    copier=VECTORS,
    requirement=DSP.requirement,
)
