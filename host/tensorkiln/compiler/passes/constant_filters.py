"""Filters whose output cannot vary get plain constants.

Training leaves dead filters with biases near 2**30 and vanishing multipliers. One of them would
otherwise force its whole layer onto the slower arithmetic that such values need.
"""

from dataclasses import replace

import numpy as np

from tensorkiln.compiler.ir.fixed_point import rescale
from tensorkiln.compiler.ir.graph import Graph
from tensorkiln.compiler.ir.trained import Trained
from tensorkiln.compiler.ir.window_layers import Conv


def simplify_constant_filters(graph: Graph) -> Graph:
    nodes = [
        replace(node, operation=_simplified(node.operation))
        if isinstance(node.operation, Conv) and node.operation.is_int8
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=nodes)


def _simplified(conv: Conv) -> Conv:
    codes, wraps = conv.output, conv.may_overflow()
    least, greatest = (
        np.clip(
            rescale(np.where(wraps, 0, sums), conv.multipliers, conv.shifts),
            codes.low - codes.zero_point,
            codes.high - codes.zero_point,
        )
        for sums in conv.accumulator_range()
    )
    constant = ((least == greatest) & ~wraps) | (conv.multipliers == 0)
    shared_factor = np.ptp(conv.multipliers) == np.ptp(conv.shifts) == 0
    if shared_factor and conv.multipliers[0] and not isinstance(codes.zero_point, Trained):
        return conv  # kernels keep a shared factor out of the weights
    # Kernels are fastest where the filters' shifts are close together.
    right = int(np.clip(-conv.shifts[~constant].max(initial=-12), 1, 12))
    return replace(
        conv,
        weights=np.where(constant[:, None, None, None], np.int8(0), conv.weights),
        bias=np.where(constant, least << right + 1, conv.bias),
        multipliers=np.where(constant, 2**30, conv.multipliers),
        shifts=np.where(constant, -right, conv.shifts),
    )
