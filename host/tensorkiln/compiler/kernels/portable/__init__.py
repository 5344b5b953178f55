"""Kernels in plain C99, for any core. Every layer has one."""

from tensorkiln.compiler.importers.layers import (
    Conv,
    Elementwise,
    FloatConv,
    PixelSum,
    Pool,
    Softmax,
    Softmax16,
    TabledAdd,
)
from tensorkiln.compiler.kernels.family import Family, only
from tensorkiln.compiler.kernels.movers import Mover
from tensorkiln.compiler.kernels.portable.add import add
from tensorkiln.compiler.kernels.portable.conv import plain_tiles
from tensorkiln.compiler.kernels.portable.depthwise import depthwise
from tensorkiln.compiler.kernels.portable.elementwise import elementwise
from tensorkiln.compiler.kernels.portable.pool import pixel_sum, pool
from tensorkiln.compiler.kernels.portable.softmax import softmax
from tensorkiln.compiler.kernels.portable.softmax16 import softmax16
from tensorkiln.compiler.kernels.tiling import tiled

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
