"""Rules for quantized operators that divide by something known only on the device."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.fixed_point import (
    INT32_MAX,
    Factor,
    exp_q31,
    q31,
    rescale,
    shift_rounded,
)
from tensorkiln.compiler.ir.formula import FormulaBuilder, Recipe, clamp, to_code
from tensorkiln.compiler.ir.graph import Expr, Node, Quantization, Tensor, require
from tensorkiln.compiler.ir.matrix_layers import Softmax
from tensorkiln.compiler.ir.operators import Normalize, Pointwise
from tensorkiln.compiler.passes.lowering import formulas
from tensorkiln.compiler.passes.lowering.checks import is_exact, output_of, require_types
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit

_ROOT_HALF, _FOURTH_ROOT_TWO = q31(math.sqrt(0.5)), 2**0.25


def normalize(builder: Builder, node: Node[Normalize]) -> Tensor:
    """Along the last axis, where the layout pass has put it."""
    function = node.operation.function
    if not is_exact(node):
        require(function == "softmax", "it has no integer kernel")
        return _softmax_at_any_scale(builder, node)
    rules = {"l2": _l2_normalization, "log_softmax": _log_softmax, "softmax": _softmax}
    return rules[function](builder, node)


def _softmax(builder: Builder, node: Node[Normalize]) -> Tensor:
    source, result = node.source, node.result
    require_types("int8 int16", source)
    require_types(f"{source.dtype} int16", result)
    real, depth = node.operation.gain * source.scale, source.shape[-1]
    if source.dtype == "int16":
        require(0 < real < 1, "beta times the input's scale is out of range")
        zero, factor = 0, Factor.nearest(real / (10 / 65535))
    else:
        require(real * 2**26 > 1, "beta times the input's scale is too small")
        zero, factor = np.iinfo(result.dtype).min, Factor.nearest(min(real * 2**26, 2.0**31 - 1))
    span = result.scale * (np.iinfo(result.dtype).max + 1 - zero)
    require(int(result.zero_point) == zero and abs(span - 1) < 1e-3, "the output must span [0, 1)")
    layer = Softmax(source.count // depth, depth, source.dtype, factor, result.dtype)
    return builder.layer(layer, [source])


def _softmax_at_any_scale(builder: Builder, node: Node[Normalize]) -> Tensor:
    """In 16 bits, which are then rounded. Each term of a row's sum is good to 2**-20."""
    source, result = node.source, node.result
    require_types("int8", source, result)
    require(source.shape[-1] <= 1024, "its rows are too long for sums of 32 bits")
    require(source.scale < 31 and result.scale >= 2**-14, "its scales are out of range")
    fine = Tensor("int16", source.shape, Quantization.of(2**-16, -32768))
    shares = _softmax(builder, replace(node, outputs=(fine,)))
    recipe = formulas.requantize(-32768, Factor.nearest(2**-16 / result.scale), output_of(node))
    return builder.elementwise("requantize", recipe, [shares], "int8")


def _times(m: FormulaBuilder, a: Expr, b: Expr) -> Expr:
    return m.let("product", m.rescale(a, Factor(b, 0)))


def _doubled(m: FormulaBuilder, value: Expr, times: int) -> Expr:
    """Saturates, for a value that is not negative."""
    top = INT32_MAX >> times
    return m.let("scaled", tirx.Select(value > top, INT32_MAX, tirx.min(value, top) * 2**times))


def _over_rows(builder: Builder, reduce: Callable[..., Expr], terms: Tensor) -> Any:
    return emit(builder, lambda x: reduce(x, -1, keepdims=True), terms)


def divide(node: Node[Pointwise]) -> Recipe:
    """A zero divisor, for which the reference has no answer, saturates."""
    (top, bottom), output = node.inputs, output_of(node)
    require_types("int8", top, bottom, node.result)
    factor = Factor.nearest(top.scale / (bottom.scale * node.result.scale))
    require(factor.shift <= 15, "the output's scale is too small")

    def quotient(m: FormulaBuilder, x: Expr, y: Expr) -> Expr:
        y = m.let("divisor", y - bottom.zero_point)
        x = m.let("dividend", tirx.Select(y < 0, top.zero_point - x, x - top.zero_point))
        size = m.let("size", tirx.max(tirx.abs(y), 1))
        below = m.let("below", m.headroom(size))
        above = m.let("above", m.headroom(2 * tirx.max(x, -1 - x) + 1) + 1)
        ratio = m.rescale(x, Factor(m.reciprocal(size << below), above))
        shift = m.let("shift", factor.shift - 30 + below - above)
        steps = m.rescale(ratio, Factor(factor.multiplier, tirx.max(shift, -31)))
        steps = tirx.Select(shift < -31, 0, steps)
        return to_code(tirx.Select(y == 0, x * 2**15, steps), output)

    return quotient


def _pairs_of_spare_bits(m: FormulaBuilder, total: Expr) -> Expr:
    return m.let("pairs", (m.headroom(tirx.max(total, 1)) >> 1) - 1)


def _inverse_root(m: FormulaBuilder, total: Expr) -> Expr:
    """The multiplier of 1 / sqrt(total): five Newton steps in Q3.28, from within [1/4, 1)."""
    x = m.let("x", tirx.max(total, 2))
    pairs = _pairs_of_spare_bits(m, x)
    half, guess = m.let("half", (x << 2 * pairs >> 1) + 1 >> 1), 2**28
    for _ in range(5):
        cube = _doubled(m, _times(m, _times(m, guess, guess), guess), 6)
        guess = _doubled(m, _times(m, guess, 3 << 27) - _times(m, half, cube), 3)
    root = _times(m, guess, _ROOT_HALF) << tirx.max(pairs - 11, 0)
    return tirx.Select(total > 1, root, INT32_MAX)


def _root_shift(m: FormulaBuilder, total: Expr) -> Expr:
    return tirx.min(_pairs_of_spare_bits(m, total) - 11, 0)


def inverse_root(node: Node[Pointwise]) -> Recipe:
    """The reference stops at a negative input, for which this gives the largest code."""
    source, result = node.source, node.result
    require_types("int8 int16", source, result)
    factor, output = Factor.nearest(1 / (math.sqrt(source.scale) * result.scale)), output_of(node)
    require(factor.shift >= -11, "the output's scale is too large")

    def formula(m: FormulaBuilder, code: Expr) -> Expr:
        x = m.let("x", code - source.zero_point)
        fine = m.rescale(1, Factor(_inverse_root(m, x), _root_shift(m, x) + 20))
        steps = m.rescale(fine, Factor(factor.multiplier, factor.shift - 20))
        return tirx.Select(x > 0, to_code(steps, output), output.high)

    return formula


def _l2_normalization(builder: Builder, node: Node[Normalize]) -> Tensor:
    source = node.source
    require_types("int8", source, node.result)
    require(source.shape[-1] <= 8192, "rows of more than 8,192 values are not supported")
    zero = source.zero_point
    squares = builder.elementwise("square", lambda _, x: (x - zero) * (x - zero), [source], "int32")
    sums = _over_rows(builder, ops.sum, squares)

    def normalized(m: FormulaBuilder, x: Expr, multiplier: Expr, shift: Expr) -> Expr:
        return clamp(m.rescale(x - zero, Factor(multiplier, shift + 7)), -128, 127)

    factor = [
        builder.elementwise(f.__name__[1:], f, [sums], "int32")
        for f in (_inverse_root, _root_shift)
    ]
    return builder.elementwise("normalize", normalized, [source, *factor], "int8")


def _log_softmax(builder: Builder, node: Node[Normalize]) -> Tensor:
    source, result = node.source, node.result
    require_types("int8", source, result)
    require(
        (result.scale, int(result.zero_point)) == (1 / 16, 127), "the output must span (-16, 0]"
    )
    require(source.shape[-1] < 4096, "rows of 4,096 values or more are not supported")
    require(2**-26 < source.scale < 16, "the input's scale is out of range")
    factor = Factor.nearest(source.scale * 2**26)
    reach = min((31 << 26) >> factor.shift, 255)
    exponentials = np.zeros(256, np.int32)  # Q12.19, by distance from the row's largest code
    for gap in range(reach + 1):
        exponentials[gap] = shift_rounded(exp_q31(int(rescale(-gap, *factor))), 12)

    def log_share(m: FormulaBuilder, x: Expr, largest: Expr, log_sum: Expr) -> Expr:
        # Below -16 every result is the lowest code, so limiting the terms changes nothing.
        logit = m.rescale(tirx.max(x - largest, -reach), factor)
        value = tirx.max(logit, -(17 << 26)) - log_sum
        code = clamp(127 - (2**21 - value >> 22), -128, 127)
        return tirx.Select(largest - x > reach, -128, code)

    row = [source, _over_rows(builder, ops.max, source)]
    terms = builder.elementwise(
        "exp", lambda m, x, top: m.lookup(exponentials, top - x), row, "int32"
    )
    logs = builder.elementwise("log", _logarithm, [_over_rows(builder, ops.sum, terms)], "int32")
    return builder.elementwise("log_softmax", log_share, [*row, logs], "int8")


def _logarithm(m: FormulaBuilder, x: Expr) -> Expr:
    """From Q12.19 to Q5.26: x = r * 2**(k/2), and a rational function of r near 2**-0.25."""
    spare = m.let("spare", m.headroom(x))
    is_low = m.headroom(_times(m, x, _ROOT_HALF)) > spare
    r = m.let(
        "r", tirx.Select(is_low, _doubled(m, _times(m, x << spare, _ROOT_HALF), 1), x << spare)
    )
    quarters = m.let("quarters", tirx.Select(is_low, 45, 47) - 4 * spare)
    centre = q31(1 / _FOURTH_ROOT_TWO)
    mean, q = m.let("mean", (r >> 1) + (centre + 1) // 2), m.let("q", 2 * (r - centre))
    square = _times(m, q, q)
    above = _times(m, q, r) + _times(m, _times(m, q, square), q31(11 / 240 * _FOURTH_ROOT_TWO))
    curve = q31(2 / _FOURTH_ROOT_TWO - _FOURTH_ROOT_TWO) + q
    curve += _times(m, square, q31(_FOURTH_ROOT_TWO / 20))
    below = _times(m, mean, curve) + _times(m, q, q31(_FOURTH_ROOT_TWO / 4))
    above = m.let("above", above)
    coarse = above + 32 - (above < 0).astype("int32") >> 6
    fraction = _times(m, coarse, m.reciprocal((below >> 1) + 2**30))
    return 2 * (_times(m, quarters * 2**23, q31(math.log(2))) + fraction)
