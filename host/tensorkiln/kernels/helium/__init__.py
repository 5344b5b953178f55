"""Kernels for Arm's vector extension. Each routine has a twin in C, for soft-float builds."""

from tensorkiln.frontend.layers import Conv, FloatConv, Pool, TabledAdd
from tensorkiln.kernels.dsp import DSP
from tensorkiln.kernels.family import Family, only
from tensorkiln.kernels.helium import floats, tile
from tensorkiln.kernels.helium.add import add
from tensorkiln.kernels.helium.assembly import VECTORS
from tensorkiln.kernels.helium.depthwise import depthwise
from tensorkiln.kernels.helium.pool import LARGEST
from tensorkiln.kernels.portable.pool import lane_pool
from tensorkiln.kernels.tiling import tiled

HELIUM = Family(
    {
        Conv: [depthwise, tiled(tile.tiles)],
        FloatConv: [tiled(floats.tiles)],
        Pool: [lane_pool(16, LARGEST)],
        TabledAdd: [only(add)],
    },
    fallback=DSP,
    simd_bytes=16,
    mover=VECTORS,
    requirement=DSP.requirement,
)
