"""Integer arithmetic on single values, as formulas for the Elementwise layer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tensorkiln.compiler.importers.fixed_point import Factor, rescale
from tensorkiln.compiler.importers.graph import Expr
from tensorkiln.compiler.importers.layers import Arithmetic, Codes, Formula
from tensorkiln.tensors import Array

_HALF = Factor.nearest(0.5)


def clamp(value: Expr, low: int, high: int) -> Expr:
    return tirx.min(tirx.max(value, low), high)


def to_code(value: Expr, codes: Codes) -> Expr:
    """Clamps before it adds the zero point, so that nothing overflows."""
    zero = codes.zero_point
    return clamp(value, max(codes.low - zero, -(2**31)), min(codes.high - zero, 2**31 - 1)) + zero


def mean(total: Expr, count: Expr) -> Expr:
    """With ties rounded away from zero."""
    half = tirx.truncdiv(count, 2)
    return tirx.truncdiv(tirx.Select(total < 0, total - half, total + half), count)


def requantize(zero_point: int, factor: Factor, output: Codes) -> Formula:
    return lambda m, x: to_code(m.rescale(x - zero_point, factor), output)


def multiply(zero_points: tuple[int, int], factor: Factor, output: Codes) -> Formula:
    a0, b0 = zero_points
    return lambda m, a, b: to_code(m.rescale((a - a0) * (b - b0), factor), output)


def on_common_scale(
    zero_points: tuple[int, int],
    factors: tuple[Factor, Factor],
    headroom: int,
    combine: Callable[[Arithmetic, Expr, Expr], Expr],
) -> Formula:
    """Brings two operands to one scale, with `headroom` more bits, and combines them."""

    def formula(m: Arithmetic, *codes: Expr) -> Expr:
        values = [
            (code - zero) * 2 ** (headroom - 1)
            if factor == _HALF and headroom  # always so for the operand with the larger scale
            else m.rescale((code - zero) * 2**headroom, factor)
            for code, zero, factor in zip(codes, zero_points, factors, strict=True)
        ]
        return combine(m, m.let("first", values[0]), m.let("second", values[1]))

    return formula


@dataclass(frozen=True)
class Add:
    """A formula whose terms stay in sight, so that a pass can find a cheaper one."""

    zero_points: tuple[int, int]
    scales: tuple[float, float, float]  # the operands' and the result's
    output: Codes
    subtract: bool = False

    def __post_init__(self) -> None:
        self._factors()  # refuses scales that are too far apart

    def __call__(self, m: Arithmetic, *codes: Expr) -> Expr:
        headroom, factors, last = self._factors()
        return on_common_scale(
            self.zero_points,
            factors,
            headroom,
            lambda m, a, b: to_code(
                m.rescale(a - b if self.subtract else a + b, last), self.output
            ),
        )(m, *codes)

    def results(self, a: Array, b: Array) -> Array:
        """What the formula gives for arrays of codes."""
        headroom, factors, last = self._factors()
        a, b = (
            rescale((codes - zero) << headroom, *factor)
            for codes, zero, factor in zip((a, b), self.zero_points, factors, strict=True)
        )
        total: Array = rescale(a - b if self.subtract else a + b, *last) + self.output.zero_point
        return total.clip(self.output.low, self.output.high)

    def _factors(self) -> tuple[int, tuple[Factor, Factor], Factor]:
        a, b, result = self.scales
        headroom, common = 15 if self.output.dtype == "int16" else 20, 2 * max(a, b)
        last = Factor.nearest(common / (2**headroom * result))
        return headroom, (Factor.nearest(a / common), Factor.nearest(b / common)), last


def quantize(scale: float, output: Codes, rounding: str) -> Formula:
    """`rounding` is C's round for ties away from zero, or nearbyint for ties to even."""
    low, high = (
        tirx.const(end - output.zero_point, "float32") for end in (output.low, output.high)
    )

    def formula(m: Arithmetic, x: Expr) -> Expr:
        steps = m.let("steps", x / tirx.const(scale, "float32"))
        limited = tirx.Select(steps > low, tirx.Select(steps < high, steps, high), low)  # NaN too
        whole = tirx.call_pure_extern("float32", rounding, limited)
        return whole.astype("int32") + output.zero_point

    return formula


def dequantize(scale: float, zero_point: int) -> Formula:
    return lambda _, x: (x - zero_point).astype("float32") * tirx.const(scale, "float32")


def table(values: Array) -> Formula:
    """For an int8 operand: `values` are the results for -128 to 127."""
    return lambda m, x: m.lookup(values, x + 128)


def _sigmoid_table() -> Array:
    """Q0.16 at steps of 1/24, each entry lifted by half of what a chord misses at its middle."""
    start, middle, end = (2**16 / (1 + np.exp(-(np.arange(255) + i) / 24)) for i in (0, 0.5, 1))
    return np.append(np.rint(start + (middle - (start + end) / 2) / 2), 2**16 - 1).astype(np.uint16)


def _interpolated_sigmoid(m: Arithmetic, x: Expr, bits: int, beyond: int) -> Expr:
    """The sigmoid of |x| / 2**bits table steps, with `bits` more bits than the table has."""
    size = m.let("size", tirx.abs(x))
    step, entries = m.let("step", tirx.min(size >> bits, 254)), _sigmoid_table()
    left, right = m.let("left", m.lookup(entries, step)), m.lookup(entries, step + 1)
    between = left * 2**bits + (size & 2**bits - 1) * (right - left)
    return m.let("sigmoid", tirx.Select(size >> bits >= 255, beyond, between))


def logistic16(m: Arithmetic, x: Expr) -> Expr:
    """Q0.15, for x in units of 1 / (3 * 4096)."""
    x = m.let("x", x)
    value = _interpolated_sigmoid(m, x, 9, 0x7FFF << 10)
    return tirx.Select(x >= 0, value + 2**9, 2**25 + 2**9 - 1 - value) >> 10


def tanh16(m: Arithmetic, x: Expr) -> Expr:
    """As logistic16, by tanh(x) = 2 * sigmoid(2 * x) - 1."""
    x = m.let("x", x)
    value = _interpolated_sigmoid(m, x, 8, 0xFFFF << 8) - 2**23
    return tirx.Select(x >= 0, value + 2**7, 2**7 - 1 - value) >> 8
