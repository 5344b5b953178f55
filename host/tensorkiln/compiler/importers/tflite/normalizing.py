"""Integer operators that divide by something known only on the device, bit for bit."""

import math

import numpy as np
from tvm import relax, tirx

from tensorkiln.compiler.importers import formulas
from tensorkiln.compiler.importers.emitter import require
from tensorkiln.compiler.importers.fixed_point import (
    INT32_MAX,
    Factor,
    exp_q31,
    q31,
    rescale,
    shift_rounded,
)
from tensorkiln.compiler.importers.graph import Expr
from tensorkiln.compiler.importers.layers import Arithmetic
from tensorkiln.compiler.importers.tflite.reader import Operator
from tensorkiln.compiler.importers.tflite.scope import Converter, Scope, codes, require_types

_ROOT_HALF, _FOURTH_ROOT_TWO = q31(math.sqrt(0.5)), 2**0.25


def _times(m: Arithmetic, a: Expr, b: Expr) -> Expr:
    return m.let("product", m.rescale(a, Factor(b, 0)))


def _doubled(m: Arithmetic, value: Expr, times: int) -> Expr:
    """Saturates, for a value that is not negative."""
    top = INT32_MAX >> times
    return m.let("scaled", tirx.Select(value > top, INT32_MAX, tirx.min(value, top) * 2**times))


def _row_sums(scope: Scope, terms: Expr) -> Expr:
    return scope.emit(relax.op.sum(terms, -1, keepdims=True))


def _div(scope: Scope, op: Operator) -> Expr:
    """A zero divisor, for which the reference has no answer, saturates."""
    (top, bottom), output = op.inputs, codes(op.result, op.options("DivOptions"))
    require_types("int8", top, bottom, op.result)
    factor = Factor.nearest(top.scale / (bottom.scale * op.result.scale))
    require(factor.shift <= 15, "the output's scale is too small")

    def quotient(m: Arithmetic, x: Expr, y: Expr) -> Expr:
        y = m.let("divisor", y - bottom.zero_point)
        x = m.let("dividend", tirx.Select(y < 0, top.zero_point - x, x - top.zero_point))
        size = m.let("size", tirx.max(tirx.abs(y), 1))
        below = m.let("below", m.headroom(size))
        above = m.let("above", m.headroom(2 * tirx.max(x, -1 - x) + 1) + 1)
        ratio = m.rescale(x, Factor(m.reciprocal(size << below), above))
        shift = m.let("shift", factor.shift - 30 + below - above)
        steps = m.rescale(ratio, Factor(factor.multiplier, tirx.max(shift, -31)))
        steps = tirx.Select(shift < -31, 0, steps)
        return formulas.to_code(tirx.Select(y == 0, x * 2**15, steps), output)

    return scope.elementwise(op, quotient)


def _pairs_of_spare_bits(m: Arithmetic, total: Expr) -> Expr:
    return m.let("pairs", (m.headroom(tirx.max(total, 1)) >> 1) - 1)


def _inverse_root(m: Arithmetic, total: Expr) -> Expr:
    """The multiplier of 1 / sqrt(total): five Newton steps in Q3.28, from within [1/4, 1)."""
    x = m.let("x", tirx.max(total, 2))
    pairs = _pairs_of_spare_bits(m, x)
    half, guess = m.let("half", (x << 2 * pairs >> 1) + 1 >> 1), 2**28
    for _ in range(5):
        cube = _doubled(m, _times(m, _times(m, guess, guess), guess), 6)
        guess = _doubled(m, _times(m, guess, 3 << 27) - _times(m, half, cube), 3)
    root = _times(m, guess, _ROOT_HALF) << tirx.max(pairs - 11, 0)
    return tirx.Select(total > 1, root, INT32_MAX)


def _root_shift(m: Arithmetic, total: Expr) -> Expr:
    return tirx.min(_pairs_of_spare_bits(m, total) - 11, 0)


def _rsqrt(scope: Scope, op: Operator) -> Expr:
    """The reference stops at a negative input, for which this gives the largest code."""
    source, result = op.inputs[0], op.result
    require_types("int8 int16", source, result)
    factor, output = Factor.nearest(1 / (math.sqrt(source.scale) * result.scale)), codes(result)
    require(factor.shift >= -11, "the output's scale is too large")

    def formula(m: Arithmetic, code: Expr) -> Expr:
        x = m.let("x", code - source.zero_point)
        fine = m.rescale(1, Factor(_inverse_root(m, x), _root_shift(m, x) + 20))
        steps = m.rescale(fine, Factor(factor.multiplier, factor.shift - 20))
        return tirx.Select(x > 0, formulas.to_code(steps, output), output.high)

    return scope.elementwise(op, formula)


def _l2_normalization(scope: Scope, op: Operator) -> Expr:
    source, emit = op.inputs[0], scope.emit
    require_types("int8", source, op.result)
    require(source.shape[-1] <= 8192, "rows of more than 8,192 values are not supported")
    zero, value = source.zero_point, scope[source]
    squares = emit.elementwise("square", lambda _, x: (x - zero) * (x - zero), [value], "int32")
    sums = _row_sums(scope, squares)

    def normalized(m: Arithmetic, x: Expr, multiplier: Expr, shift: Expr) -> Expr:
        return formulas.clamp(m.rescale(x - zero, Factor(multiplier, shift + 7)), -128, 127)

    factor = [
        emit.elementwise(f.__name__[1:], f, [sums], "int32") for f in (_inverse_root, _root_shift)
    ]
    return emit.elementwise("normalize", normalized, [value, *factor], "int8")


def _log_softmax(scope: Scope, op: Operator) -> Expr:
    source, result, emit = op.inputs[0], op.result, scope.emit
    require_types("int8", source, result)
    require((result.scale, result.zero_point) == (1 / 16, 127), "the output must span (-16, 0]")
    require(source.shape[-1] < 4096, "rows of 4,096 values or more are not supported")
    require(2**-26 < source.scale < 16, "the input's scale is out of range")
    factor = Factor.nearest(source.scale * 2**26)
    reach = min((31 << 26) >> factor.shift, 255)
    exponentials = np.zeros(256, np.int32)  # Q12.19, by distance from the row's largest code
    for gap in range(reach + 1):
        exponentials[gap] = shift_rounded(exp_q31(int(rescale(-gap, *factor))), 12)

    def log_share(m: Arithmetic, x: Expr, largest: Expr, log_sum: Expr) -> Expr:
        # Below -16 every result is the lowest code, so limiting the terms changes nothing.
        logit = m.rescale(tirx.max(x - largest, -reach), factor)
        value = tirx.max(logit, -(17 << 26)) - log_sum
        code = formulas.clamp(127 - (2**21 - value >> 22), -128, 127)
        return tirx.Select(largest - x > reach, -128, code)

    row = [scope[source], emit(relax.op.max(scope[source], -1, keepdims=True))]
    terms = emit.elementwise("exp", lambda m, x, top: m.lookup(exponentials, top - x), row, "int32")
    logs = emit.elementwise("log", _logarithm, [_row_sums(scope, terms)], "int32")
    return emit.elementwise("log_softmax", log_share, [*row, logs], "int8")


def _logarithm(m: Arithmetic, x: Expr) -> Expr:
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


CONVERTERS: dict[str, Converter] = {
    "DIV": _div,
    "L2_NORMALIZATION": _l2_normalization,
    "LOG_SOFTMAX": _log_softmax,
    "RSQRT": _rsqrt,
}
