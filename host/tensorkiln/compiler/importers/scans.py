"""Running sums and ranking, which TVM can only hand to its runtime."""

import math

from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Tensor, axis_of, require
from tensorkiln.compiler.ir.scans import RunningSum, Top


def running_sum(
    builder: Builder, value: Tensor, axis: int, exclusive: bool, reverse: bool
) -> Tensor:
    layer = RunningSum(value.dtype, *_around(value, axis), bool(exclusive), bool(reverse))
    return builder.add(layer, [builder.codes(value)], Tensor(value.dtype, value.shape))


def top(
    builder: Builder, value: Tensor, count: int, axis: int, largest: bool, index_dtype: str
) -> list[Tensor]:
    layer = Top(value.dtype, *_around(value, axis), count, bool(largest), index_dtype)
    require(0 < count <= layer.length, "k is out of range")
    shape = list(value.shape)
    shape[axis] = count
    codes, indices = (Tensor(dtype, tuple(shape)) for dtype in (value.dtype, index_dtype))
    builder.add(layer, [builder.codes(value)], codes, indices)
    return [builder.reinterpret(codes, value.like(shape)), indices]


def _around(value: Tensor, axis: int) -> tuple[int, int, int]:
    shape, axis = value.shape, axis_of(value.shape, axis)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
