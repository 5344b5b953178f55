"""Integer operators on single values, with TensorFlow Lite Micro's arithmetic."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import tirx

from tensorkiln.compiler.importers import fixed_point, formulas
from tensorkiln.compiler.importers.emitter import require
from tensorkiln.compiler.importers.fixed_point import Factor, rescale, shift_rounded
from tensorkiln.compiler.importers.graph import Expr
from tensorkiln.compiler.importers.layers import Arithmetic, Codes, Formula
from tensorkiln.compiler.importers.tflite.reader import Operator, Tensor
from tensorkiln.compiler.importers.tflite.scope import (
    Converter,
    Scope,
    codes,
    require_types,
    required_options,
)
from tensorkiln.tensors import Array, round_half_away


def _binary(op: Operator) -> tuple[Tensor, Tensor, tuple[int, int]]:
    a, b = op.inputs
    require_types("int8 int16", a, b)
    return a, b, (a.zero_point, b.zero_point)


def _add(op: Operator, subtract: bool = False) -> Formula:
    a, b, zeros = _binary(op)
    require_types(a.dtype, op.result)
    output = codes(op.result, op.options("SubOptions" if subtract else "AddOptions"))
    return formulas.Add(zeros, (a.scale, b.scale, op.result.scale), output, subtract)


def _mul(op: Operator) -> Formula:
    a, b, zeros = _binary(op)
    factor = Factor.nearest(a.scale * b.scale / op.result.scale)
    return formulas.multiply(zeros, factor, codes(op.result, op.options("MulOptions")))


def _squared_difference(op: Operator) -> Formula:
    a, b, zeros = _binary(op)
    headroom, common = 7 * (a.dtype == "int8"), 2 * max(a.scale, b.scale)
    last = Factor.nearest(common**2 / (4**headroom * op.result.scale))

    def combine(m: Arithmetic, x: Expr, y: Expr) -> Expr:
        return formulas.to_code(m.rescale((x - y) * (x - y), last), codes(op.result))

    factors = Factor.nearest(a.scale / common), Factor.nearest(b.scale / common)
    return formulas.on_common_scale(zeros, factors, headroom, combine)


def _comparison(relation: type, op: Operator) -> Formula:
    a, b, zeros = _binary(op)
    require(a.dtype == "int8" and max(a.scale, b.scale) < 1, "it takes int8 with scales below 1")
    factors = Factor.nearest(a.scale), Factor.nearest(b.scale)
    return formulas.on_common_scale(zeros, factors, 8, lambda _, x, y: relation(x, y))


def _prelu(op: Operator) -> Formula:
    source, alpha = op.inputs
    require_types("int8 int16", source, op.result)
    up = Factor.nearest(source.scale / op.result.scale)
    down = Factor.nearest(source.scale * alpha.scale / op.result.scale)
    return lambda m, x, slope: _two_slopes(m, op, x, up, down, slope - alpha.zero_point)


def _leaky_relu(op: Operator) -> Formula:
    scale, alpha = op.inputs[0].scale, required_options(op, "LeakyReluOptions").Alpha()
    require(alpha >= 0, "a negative alpha is not supported")
    up, down = (Factor.nearest(real / op.result.scale) for real in (scale, scale * alpha))
    return lambda m, x: _two_slopes(m, op, x, up, down, 1)


def _two_slopes(m: Arithmetic, op: Operator, x: Expr, up: Factor, down: Factor, by: Expr) -> Expr:
    x = m.let("x", x - op.inputs[0].zero_point)
    return formulas.to_code(
        tirx.Select(x >= 0, m.rescale(x, up), m.rescale(x * by, down)), codes(op.result)
    )


def _relu(op: Operator) -> Formula:
    source, result = op.inputs[0], op.result
    output = Codes.spanning(result.dtype, result.scale, result.zero_point, (0, math.inf))
    factor = Factor.nearest(source.scale / result.scale)
    return formulas.requantize(source.zero_point, factor, output)


def _relu6(op: Operator) -> Formula:
    """The reference does not look at the output's quantization."""
    source = op.inputs[0]
    limits = Codes.spanning(source.dtype, source.scale, source.zero_point, (0, 6))
    return lambda _, x: formulas.clamp(x, limits.low, limits.high)


def _abs(op: Operator) -> Formula:
    source, result = op.inputs[0], op.result
    factor = Factor.nearest(source.scale / result.scale)
    return lambda m, x: formulas.to_code(
        m.rescale(tirx.abs(x - source.zero_point), factor), codes(result)
    )


def _quantize(op: Operator) -> Formula:
    source, result = op.inputs[0], op.result
    if source.dtype == "float32":
        return formulas.quantize(result.scale, codes(result), "round")
    require_types("int8 uint8 int16 int32", source)
    factor = Factor.nearest(source.scale / result.scale)
    return formulas.requantize(source.zero_point, factor, codes(result))


def _dequantize(op: Operator) -> Formula:
    require_types("float32", op.result)
    return formulas.dequantize(op.inputs[0].scale, op.inputs[0].zero_point)


def _sigmoidal(op: Operator, is_tanh: bool) -> Formula:
    source = op.inputs[0]
    require_types("int8 int16", source, op.result)
    if source.dtype == "int16":
        return _sigmoidal16(source.scale, is_tanh)
    factor = Factor.nearest(source.scale * 2**27)
    require(0 <= factor.shift < 31, "the input's scale is out of range")
    reach = (15 << 27) >> factor.shift

    def result(x: int) -> int:
        if abs(x) >= reach:
            return 127 if x > -reach else -128
        argument = int(rescale(x, *factor))
        if is_tanh:
            return int(shift_rounded(fixed_point.tanh_q31(argument), 24))
        return int(shift_rounded(fixed_point.logistic_q31(argument), 23)) - 128

    return _table([result(x) for x in _centred(source).tolist()])


def _sigmoidal16(scale: float, is_tanh: bool) -> Formula:
    power = round(math.log2(scale))
    if abs(math.log2(scale) - power) < 1e-3 and power in (-12, -12 + is_tanh):
        multiplier, shift = 3 << power + 12, 0
    else:
        real = scale * 4096 * 3
        require(real < 2**16, "the input's scale is out of range")
        shift = next((bits for bits in range(31) if real * 2**bits > 32767 / 2), 31)
        multiplier = int(real * 2**shift)
    function = formulas.tanh16 if is_tanh else formulas.logistic16
    return lambda m, x: function(m, x * multiplier + (1 << shift >> 1) >> shift)


def _hard_swish(op: Operator) -> Formula:
    """x * relu6(x + 3) / 6 in 16-bit fixed point."""
    fine_scale, fine = op.inputs[0].scale / 128, _centred(op.inputs[0]) * 128
    out = Factor.nearest(fine_scale / op.result.scale)
    ramp = Factor.nearest(fine_scale / (3 / 32768))
    require(out.shift <= 0 and ramp.shift < 31, "the output's scale is too small")

    def times(values: Array, factor: Factor) -> Array:
        return np.asarray(values * min(factor.multiplier + 2**15 >> 16, 32767) + 2**14 >> 15)

    def saturated(values: Array) -> Array:
        return values.clip(-32768, 32767)

    if ramp.shift > 0:
        gate = saturated(2 * times(saturated(fine << ramp.shift - 1), ramp))
    else:
        gate = shift_rounded(times(fine, ramp), -ramp.shift)
    product = np.trunc((gate + 2**15 >> 1) * times(fine, out) / 2**15).astype(np.int64)
    return _table(shift_rounded(product, -out.shift) + op.result.zero_point)


def _elu(op: Operator) -> Formula:
    return _tabulated(lambda x: np.where(x < 0, np.exp(x).astype(np.float32) - 1, x), op)


def _tabulated(function: Callable[[Array], Array], op: Operator) -> Formula:
    """Dequantizes and quantizes in float32, as the references do."""
    real = np.float32(op.inputs[0].scale) * _centred(op.inputs[0]).astype(np.float32)
    with np.errstate(all="ignore"):
        steps = function(real.astype(float)).astype(np.float32) * (1 / np.float32(op.result.scale))
    return _table(round_half_away(np.fmin(np.fmax(steps, -256), 256)) + op.result.zero_point)


def _gelu(op: Operator) -> Formula:
    options = op.options("GeluOptions")

    def gelu(x: Array) -> Array:
        if options and options.Approximate():
            return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
        return np.asarray(x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)))

    return _tabulated(gelu, op)


def _centred(source: Tensor) -> Array:
    require_types("int8", source)
    return np.arange(-128, 128) - source.zero_point


def _table(values: Array | list[int]) -> Formula:
    return formulas.table(np.clip(values, -128, 127).astype(np.int8))


def _converter(formula: Callable[[Operator], Formula]) -> Converter:
    def convert(scope: Scope, op: Operator) -> Expr:
        return scope.elementwise(op, formula(op))

    return convert


_RELATIONS = {
    "EQUAL": tirx.EQ,
    "GREATER": tirx.GT,
    "GREATER_EQUAL": tirx.GE,
    "LESS": tirx.LT,
    "LESS_EQUAL": tirx.LE,
    "NOT_EQUAL": tirx.NE,
}
_FORMULAS: dict[str, Callable[[Operator], Formula]] = {
    "ABS": _abs,
    "ADD": _add,
    "DEQUANTIZE": _dequantize,
    "ELU": _elu,
    "EXP": partial(_tabulated, np.exp),
    "GELU": _gelu,
    "HARD_SWISH": _hard_swish,
    "LEAKY_RELU": _leaky_relu,
    "LOG": partial(_tabulated, np.log),
    "LOGISTIC": partial(_sigmoidal, is_tanh=False),
    "MUL": _mul,
    "PRELU": _prelu,
    "QUANTIZE": _quantize,
    "RELU": _relu,
    "RELU6": _relu6,
    "SQUARED_DIFFERENCE": _squared_difference,
    "SUB": partial(_add, subtract=True),
    "TANH": partial(_sigmoidal, is_tanh=True),
    **{name: partial(_comparison, relation) for name, relation in _RELATIONS.items()},
}
CONVERTERS = {name: _converter(formula) for name, formula in _FORMULAS.items()}
