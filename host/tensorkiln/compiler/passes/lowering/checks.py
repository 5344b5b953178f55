"""What the integer rules ask of a node."""

import numpy as np

from tensorkiln.compiler.ir.fixed_point import Factor, OutputRange
from tensorkiln.compiler.ir.graph import Node, Tensor, require
from tensorkiln.compiler.ir.operators import Operator


def is_exact(node: Node[Operator]) -> bool:
    """Whether its bits must be TensorFlow Lite Micro's, even where those are far from the truth."""
    return bool(node.operation.arithmetic == "tflite")


def output_of(node: Node[Operator]) -> OutputRange:
    return OutputRange.of(node.result, node.operation.limits)


def require_types(allowed: str, *tensors: Tensor) -> None:
    """All have one and the same of the types that `allowed` lists."""
    types = sorted({tensor.dtype for tensor in tensors})
    is_allowed = len(types) == 1 and types[0] in allowed.split()
    require(is_allowed, f"it takes {allowed.replace(' ', ' or ')}, not {' with '.join(types)}")


def largest_step(tensor: Tensor) -> int:
    """How far a code can lie from the zero point."""
    codes = np.iinfo(tensor.dtype)
    zero = int(tensor.zero_point)
    return max(codes.max - zero, zero - codes.min)


def safe_factor(node: Node[Operator], real: float, largest: int) -> Factor:
    """For values up to `largest`. Unless TFLite's bits are wanted, none of them may wrap."""
    factor = Factor.nearest(real)
    is_safe = largest << max(factor.shift, 0) < 2**31
    require(is_safe or is_exact(node), "its scales are too far apart for 32 bits")
    return factor
