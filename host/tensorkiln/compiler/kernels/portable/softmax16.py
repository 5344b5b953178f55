"""Softmax on int16 codes, by interpolating in tables of exp(x) and of 1 / (1 + x)."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.formula import clamp
from tensorkiln.compiler.ir.matrix_layers import Softmax
from tensorkiln.compiler.ir.trained import trained_if
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.portable.arithmetic import HEADROOM, RESCALE
from tensorkiln.compiler.kernels.program import Helper, Kernel, operations
from tensorkiln.tensors import Array, round_half_away

_INTERPOLATE = Helper(
    "interpolate",
    """\
/* The table's 513 entries span all of int16. */
static int32_t $self(const int16_t *table, int32_t x) {
    const int16_t *left = &table[256 + (x >> 7)];
    return left[0] + (((left[1] - left[0]) * (x & 127) + 64) >> 7);
}""",
    cost=operations(load=2, multiply=1, arithmetic=7),
    looks_up=True,
)


def softmax16(layer: Softmax) -> Kernel:
    k = KernelBuilder()
    source, result = k.tensors(layer)
    exp = k.constant("exponentials", _table(lambda x: np.exp(x, dtype=np.float64), -10, 0))
    inverse = k.constant("inverses", _table(lambda x: 1 / (1 + x), 0, 1))

    def look_up(table: tirx.Var, x: tirx.Expr) -> tirx.Expr:
        return k.value_of(_INTERPOLATE, Place(table).pointer(), clamp(x, -32768, 32767))

    with k.loop("row", layer.rows) as row:
        source, result = source + row * layer.depth, result + row * layer.depth
        largest, total = k.variable("largest", -32768), k.variable("sum", 0)
        with k.loop("i", layer.depth) as i:
            k.store(largest, 0, tirx.max(largest[0], wide(source[i])))
        with k.loop("i", layer.depth) as i:
            factor = (trained_if(layer.is_updatable, each) for each in layer.factor)
            gap = k.value_of(RESCALE, wide(source[i]) - largest[0], 0, *factor)
            k.put(result + i, look_up(exp, gap + 32767))
            k.store(total, 0, total[0] + wide(result[i]))
        spare = k.let("spare_bits", k.value_of(HEADROOM, total[0]))
        share = k.let("share", look_up(inverse, ((total[0] << spare >> 13) + 1 >> 1) - 3 * 2**15))
        with k.loop("i", layer.depth) as i:
            doubled = wide(result[i]) * share >> 29 - spare
            k.put(result + i, clamp(doubled + 1 >> 1, 0, 32767))
    return k.finish("softmax", "interpolated tables")


def _table(function: Callable[[Array], Array], low: float, high: float) -> Array:
    """Q0.15, in float32. Each entry is biased by half the interpolation error at its midpoint."""
    step = np.float32((high - low) / 512)
    places = np.float32(low) + np.arange(513, dtype=np.float32) * step
    ends, middles = (function(x).astype(np.float32) * 32768 for x in (places, places + step / 2))
    entries = round_half_away(ends)
    miss = round_half_away((ends[1:] + entries[:-1]) / 2) - round_half_away(middles[:-1])
    entries[:-1] -= round_half_away(miss / 2)
    return np.asarray(entries.clip(-32768, 32767), np.int16)
