"""Quantized softmax. A code is at most 255 below the largest, so exp() is a table."""

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.fixed_point import exp_q31, multiply_q31
from tensorkiln.compiler.ir.layers import Softmax
from tensorkiln.compiler.ir.trained import is_updatable
from tensorkiln.compiler.kernels.builder import KernelBuilder, wide
from tensorkiln.compiler.kernels.portable.arithmetic import (
    HEADROOM,
    MULTIPLY_Q31,
    RECIPROCAL,
    SHIFT_ROUNDED,
)
from tensorkiln.compiler.kernels.program import Kernel
from tensorkiln.tensors import Array

_SUM_BITS = 12  # the integer bits of the sum of exponentials


def softmax(layer: Softmax) -> Kernel:
    k, limits = KernelBuilder(), np.iinfo(layer.output_dtype)
    source = k.tensor("input", "int8", layer.rows * layer.depth)
    result = k.tensor("output", layer.output_dtype, layer.rows * layer.depth)
    table = _exponentials(layer)
    exponentials = k.constant("exponentials", table)
    with k.loop("row", layer.rows) as row:
        start = row * layer.depth
        largest, total = k.variable("largest", -128), k.variable("sum", 0)
        with k.loop("i", layer.depth) as i:
            k.store(largest, 0, tirx.max(largest[0], wide(source[start + i])))

        def exponential(i: tirx.Var) -> tirx.Expr:
            return exponentials[tirx.min(largest[0] - wide(source[start + i]), len(table) - 1)]

        with k.loop("i", layer.depth) as i:
            term = k.value_of(SHIFT_ROUNDED, exponential(i), _SUM_BITS)
            # Only rows of 4,096 or more can reach the limit, and their shares all round to 0.
            k.store(total, 0, tirx.min(total[0], 2**31 - 2**20) + term)
        spare = k.let("spare_bits", k.value_of(HEADROOM, total[0]))
        inverse = k.let("inverse", k.value_of(RECIPROCAL, total[0] << spare))
        shift = k.let("shift", _SUM_BITS + 30 - limits.bits - spare)
        with k.loop("i", layer.depth) as i:
            share = k.value_of(MULTIPLY_Q31, inverse, exponential(i))
            steps = tirx.if_then_else(shift < 32, k.value_of(SHIFT_ROUNDED, share, shift), 0)
            k.store(result, start + i, tirx.min(steps + limits.min, limits.max))
    return k.finish("softmax", "table of exponentials")


def _exponentials(layer: Softmax) -> Array:
    """exp() in Q0.31 by distance from the largest code, up to the first that counts as 0."""
    multiplier, shift = layer.factor
    reach = min((31 << 26) >> shift, 255)
    values = [exp_q31(multiply_q31(-gap << shift, multiplier)) for gap in range(reach + 1)]
    zeros = [0] * (256 if is_updatable() else 1)
    return np.append(np.trim_zeros(values, "b"), zeros)[:256].astype(np.int32)
