"""An int8 addition becomes one product and one entry of a table, where that gives the same codes.

The reference rescales three times. But for each code of one operand, its results lie on a straight
line in the other, and the lines are parallel. All 65,536 results are checked.
"""

import math

import numpy as np

from tensorkiln.compiler.importers.formulas import Add
from tensorkiln.compiler.importers.graph import Graph
from tensorkiln.compiler.importers.layers import Elementwise, TabledAdd

_LEAST_COUNT = 256  # for fewer elements the table is not worth its kilobyte


def tabulate_adds(graph: Graph) -> None:
    for symbol, layer in graph.layers.items():
        if isinstance(layer, Elementwise) and isinstance(layer.formula, Add):
            (dtype, shape), other = layer.operands
            count = math.prod(shape)
            if (dtype, shape) == other and dtype == layer.dtype == "int8" and count >= _LEAST_COUNT:
                graph.layers[symbol] = _tabled(layer.formula, count) or layer


def _tabled(add: Add, count: int) -> TabledAdd | None:
    a, b = np.arange(-128, 128), np.arange(256).astype(np.int8).astype(np.int64)[:, None]
    first, second, scale = add.scales
    shift = 30 - math.ceil(math.log2(256 * (first + second) / scale + 256))
    if shift < 8:
        return None
    results, (low, high) = add.results(a, b), (add.output.low, add.output.high)
    for nudge in (0, 1, -1, 2, -2):
        slope = round(first / scale * 2**shift) + nudge
        floors = (results << shift) - a * slope
        least = np.where(results > low, floors, -(2**40)).max(axis=1)
        most = np.where(results < high, floors + 2**shift - 1, 2**40).min(axis=1)
        table = np.clip(0, least, most)[:, None]
        totals = a * slope + table
        fits = np.abs(totals).max() < 2**31 and np.abs(table).max() < 2**31
        if fits and np.array_equal((totals >> shift).clip(low, high), results):
            return TabledAdd(count, slope, table.ravel().astype(np.int32), shift, add.output)
    return None
