"""What a converter works with: the values of one subgraph's tensors, and checks on operators."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite

from tensorkiln.compiler.importers.emitter import Emitter, require
from tensorkiln.compiler.importers.graph import Expr, constant
from tensorkiln.compiler.importers.layers import Codes, Formula, Limits
from tensorkiln.compiler.importers.tflite.reader import Operator, Subgraph, Tensor
from tensorkiln.errors import UnsupportedError
from tensorkiln.tensors import Array

_ACTIVATION_LIMITS = {
    tflite.ActivationFunctionType.NONE: (-math.inf, math.inf),
    tflite.ActivationFunctionType.RELU: (0.0, math.inf),
    tflite.ActivationFunctionType.RELU6: (0.0, 6.0),
    tflite.ActivationFunctionType.RELU_N1_TO_1: (-1.0, 1.0),
}


class Scope:
    def __init__(self, emit: Emitter, subgraphs: list[Subgraph], index: int) -> None:
        self.emit, self.subgraphs, self.subgraph = emit, subgraphs, subgraphs[index]
        self.values: dict[int, Expr] = {}  # by tensor
        self.handles: dict[int, tuple[bytes, bytes]] = {}  # each resource tensor's variable
        self.initial: dict[tuple[bytes, bytes], Array] = {}
        self._states: dict[object, Expr] = {}

    def __getitem__(self, tensor: Tensor) -> Expr:
        if tensor.is_variable:
            return self.emit.read(self.state(tensor.index, tensor))
        if tensor.index in self.values:
            return self.values[tensor.index]
        if tensor.data is None:
            raise UnsupportedError(f"tensor {tensor.name!r} is read, but nothing computes it")
        return constant(tensor.data)

    def real(self, tensor: Tensor) -> Expr:
        """As floats, for an operator whose weights alone are quantized."""
        if not tensor.is_quantized:
            return self[tensor]
        data, scales = known(tensor), tensor.scales
        axes = [-1 if axis == tensor.quantized_axis else 1 for axis in range(data.ndim)]
        if tensor.zero_points.any():
            data = data - tensor.zero_points.reshape(axes)
        else:
            self.emit.outermost.graph.weight_scales.append(scales)
        return constant(data.astype(np.float32) * scales.reshape(axes))

    def state(self, key: Any, like: Tensor) -> Expr:
        if key not in self._states:
            zero = like.zero_point if like.is_quantized else 0
            blank = np.full(like.shape, zero, like.dtype)
            self._states[key] = self.emit.state(self.initial.get(key, blank).reshape(like.shape))
        return self._states[key]

    def elementwise(self, op: Operator, formula: Formula) -> Expr:
        inputs = [self[tensor] for tensor in op.inputs]
        return self.emit.elementwise(op.node.operator.lower(), formula, inputs, op.result.dtype)


# Returns the operator's result, or a list of them.
Converter = Callable[[Scope, Operator], Any]


def known(tensor: Tensor) -> Array:
    if tensor.data is None:
        raise UnsupportedError(f"its input {tensor.name!r} must be a constant")
    return tensor.data


def required_options(op: Operator, kind: str) -> Any:
    options = op.options(kind)
    require(options is not None, f"its {kind} are missing")
    return options


def require_types(allowed: str, *tensors: Tensor) -> None:
    """All have one and the same of the types that `allowed` lists."""
    types = sorted({tensor.dtype for tensor in tensors})
    is_allowed = len(types) == 1 and types[0] in allowed.split()
    require(is_allowed, f"it takes {allowed.replace(' ', ' or ')}, not {' with '.join(types)}")


def activation_limits(options: Any) -> Limits:
    activation = options.FusedActivationFunction() if options else 0
    require(activation in _ACTIVATION_LIMITS, "its fused activation is not supported")
    return _ACTIVATION_LIMITS[activation]


def codes(tensor: Tensor, options: Any = None) -> Codes:
    return Codes.spanning(tensor.dtype, tensor.scale, tensor.zero_point, activation_limits(options))
