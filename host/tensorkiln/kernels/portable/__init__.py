"""Kernels in plain C99, for any core. Every layer has one."""

from tensorkiln.frontend.layers import (
    Conv,
    Elementwise,
    FloatConv,
    PixelSum,
    Pool,
    Softmax,
    Softmax16,
    TabledAdd,
)
from tensorkiln.kernels.family import Family, only
from tensorkiln.kernels.movers import Mover
from tensorkiln.kernels.portable.add import add
from tensorkiln.kernels.portable.conv import plain_tiles
from tensorkiln.kernels.portable.depthwise import depthwise
from tensorkiln.kernels.portable.elementwise import elementwise
from tensorkiln.kernels.portable.pool import pixel_sum, pool
from tensorkiln.kernels.portable.softmax import softmax
from tensorkiln.kernels.portable.softmax16 import softmax16
from tensorkiln.kernels.tiling import tiled

_CONVOLUTIONS = [depthwise(Mover(), pixels=2), tiled(plain_tiles(Mover(), taken=3))]

PORTABLE = Family(
    {
        Conv: _CONVOLUTIONS,
        FloatConv: _CONVOLUTIONS,
        Elementwise: [only(elementwise)],
        PixelSum: [only(pixel_sum)],
        Pool: [only(pool)],
        Softmax: [only(softmax)],
        Softmax16: [only(softmax16)],
        TabledAdd: [only(add)],
    }
)
