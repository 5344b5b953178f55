"""Turns the trained numbers in a kernel's code into parameters."""

from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.trained import without_marks
from tensorkiln.compiler.kernels.program import Kernel, Parameter


def with_settings(kernel: Kernel) -> Kernel:
    """There is an array for each type, and equal numbers do not share an element."""
    values: dict[str, list[float]] = {}

    def note(literal: Expr) -> Expr:
        values.setdefault(str(literal.ty), []).append(literal.value)
        return literal

    without_marks(kernel.function.body, note)
    if not values:
        return kernel
    arrays = {dtype: np.array(numbers, dtype) for dtype, numbers in values.items()}
    buffers = {t: tirx.decl_buffer(a.shape, t, "settings", layout=None) for t, a in arrays.items()}
    loads = {t: map(buffers[t].__getitem__, range(len(a))) for t, a in arrays.items()}
    body = without_marks(kernel.function.body, lambda literal: next(loads[str(literal.ty)]))
    return replace(
        kernel,
        function=tirx.PrimFunc([*kernel.function.params, *buffers.values()], body),
        own=(*kernel.own, *(Parameter("settings", array) for array in arrays.values())),
    )
