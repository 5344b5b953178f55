"""Takes a filter's sums to output values, with only the steps that a layer's constants need."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.fixed_point import OutputRange
from tensorkiln.compiler.ir.formula import clamp, to_code
from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.layers import Conv, FloatConv, Weighted
from tensorkiln.compiler.ir.trained import is_updatable
from tensorkiln.compiler.kernels.builder import KernelBuilder, wide
from tensorkiln.compiler.kernels.portable.arithmetic import (
    MULTIPLY_HIGH,
    RESCALE,
    RESCALE_WIDE,
    SATURATE,
)
from tensorkiln.tensors import Array

Finish = Callable[[Expr], Expr]
# Takes a filter's number, and loads its constants.
Finisher = Callable[[Expr], Finish]


def finisher(k: KernelBuilder, layer: Weighted, surplus: Array | int = 0) -> Finisher:
    """`surplus` is what each filter's sum holds besides the products of its inputs."""
    if isinstance(layer, FloatConv):
        return _for_floats(k, layer)
    assert isinstance(layer, Conv)
    bias = (layer.folded_bias - surplus).astype(layer.sum_dtype)
    return (_for_bounded_sums if _is_bounded(layer) else _for_any_sums)(k, layer, bias)


def limited(k: KernelBuilder, value: Expr, codes: OutputRange) -> Expr:
    is_whole = (codes.low, codes.high) == (-128, 127)
    return k.value_of(SATURATE, value) if is_whole else clamp(value, codes.low, codes.high)


class FilterTable:
    """Named constants for each filter: a row in flash, less those on which all filters agree."""

    def __init__(self, k: KernelBuilder, dtype: str, **columns: Array) -> None:
        self._k, self._dtype, self._columns = k, dtype, columns
        self._stored = [
            name
            for name, values in columns.items()
            if np.any(values != values[0]) or is_updatable()
        ]
        if self._stored:
            rows = np.stack([columns[name] for name in self._stored], axis=1)
            self._rows = k.constant("constants", rows.astype(dtype))

    def __getitem__(self, index: Expr) -> list[Expr]:
        return [
            self._k.let(name, self._rows[index * len(self._stored) + self._stored.index(name)])
            if name in self._stored
            else tirx.const(values[0].item(), self._dtype)
            for name, values in self._columns.items()
        ]


def _for_floats(k: KernelBuilder, layer: FloatConv) -> Finisher:
    table = FilterTable(k, "float32", bias=layer.bias)

    def for_filter(index: Expr) -> Finish:
        (bias,) = table[index]
        return lambda total: clamp(k.let("value", total + bias), *layer.limits)

    return for_filter


def _is_bounded(layer: Conv) -> bool:
    if (*layer.dtypes, layer.sum_dtype) != ("int8", "int8", "int32"):
        return False
    if layer.may_overflow().any() or layer.shifts.min() < -21:
        return False
    return bool(np.all(np.abs(layer.accumulator_range()) < 2**29 >> np.maximum(layer.shifts, 0)))


def _for_bounded_sums(k: KernelBuilder, layer: Conv, bias: Array) -> Finisher:
    """Both of the reference's roundings as one shift, which the zero point joins.

    The product keeps one bit more than the first rounding does. That rounding adds 1 to it, and the
    second adds half a step, less one unit of its own where the value is negative.
    """
    codes, right = layer.output, np.maximum(-layer.shifts, 0)
    table = FilterTable(
        k,
        "int32",
        bias=bias,
        gain=4 << np.maximum(layer.shifts, 0),
        multiplier=layer.multipliers,
        rounding=1 + (right > 0) * 2**right + codes.zero_point * 2 ** (right + 1),
        shift=right + 1,
        tie=(right > 0) * (codes.low < codes.zero_point),  # under ReLU no negative value survives
    )

    def for_filter(index: Expr) -> Finish:
        bias, gain, multiplier, rounding, shift, tie = table[index]

        def finish(total: Expr) -> Expr:
            total = k.let("total", total + bias)
            product = k.value_of(MULTIPLY_HIGH, total * gain, multiplier)
            rounded = product + rounding + (total >> 31) * (2 * tie)
            return limited(k, rounded >> shift, codes)

        return finish

    return for_filter


def _for_any_sums(k: KernelBuilder, layer: Conv, bias: Array) -> Finisher:
    table = FilterTable(
        k, layer.sum_dtype, bias=bias, multiplier=layer.multipliers, shift=layer.shifts
    )
    rescale = RESCALE if layer.sum_dtype == "int32" else RESCALE_WIDE

    def for_filter(index: Expr) -> Finish:
        bias, multiplier, shift = table[index]
        return lambda total: to_code(
            k.value_of(rescale, total, bias, wide(multiplier), wide(shift)), layer.output
        )

    return for_filter
