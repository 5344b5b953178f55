"""The arithmetic of folding a batch norm into the layer before it.

The compiler and both quantizers use it. Each finds such pairs in its own kind of graph.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from tensorkiln.tensors import Array

_T = TypeVar("_T")
_UFUNCS = {"Add": "add", "Div": "divide", "Mul": "multiply", "Sqrt": "sqrt", "Sub": "subtract"}


def _with_numpy(operator: str, *operands: Array) -> Any:
    return getattr(np, _UFUNCS[operator])(*operands)


def gain_and_offset(
    gamma: _T, beta: _T, mean: _T, variance: _T, epsilon: _T, op: Callable[..., _T] = _with_numpy
) -> tuple[_T, _T]:
    """A batch norm is `x * gain + offset` in each channel.

    `op` applies an ONNX operator. The importer's adds a node, as statistics need not be constant.
    """
    gain = op("Div", gamma, op("Sqrt", op("Add", variance, epsilon)))
    return gain, op("Sub", beta, op("Mul", mean, gain))


@dataclass(frozen=True)
class Filters:
    """The parameters of a convolution or a dense layer."""

    weights: Array
    bias: Array
    axis: int = 0  # of the weights, along the output's channels

    def times(self, gains: Array) -> Self:
        """The layer whose output is this one's, times a gain for each channel."""
        weights = (self.weights.swapaxes(self.axis, -1) * gains).swapaxes(self.axis, -1)
        return replace(self, weights=weights, bias=self.bias * gains)

    def plus(self, offsets: Array) -> Self:
        return replace(self, bias=self.bias + offsets)
