"""A formula over operands that broadcast."""

import contextlib
from collections.abc import Iterator, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.layers import Elementwise
from tensorkiln.compiler.ir.trained import with_literals_marked
from tensorkiln.compiler.kernels.builder import KernelBuilder
from tensorkiln.compiler.kernels.cost import loop_cycles
from tensorkiln.compiler.kernels.portable.arithmetic import (
    HEADROOM,
    RECIPROCAL,
    RESCALE,
    RESCALE_WIDE,
    SQUARE_ROOT,
)
from tensorkiln.compiler.kernels.program import Kernel
from tensorkiln.hardware import Hardware
from tensorkiln.tensors import Shape

_FUNCTIONS = {
    helper.name: helper for helper in (HEADROOM, RECIPROCAL, RESCALE, RESCALE_WIDE, SQUARE_ROOT)
}


def elementwise(layer: Elementwise) -> Kernel:
    k, formula, (result,) = KernelBuilder(), layer.formula, layer.results
    inputs = [k.tensor("input", each.dtype, each.count) for each in layer.operands]
    output = k.tensor("output", result.dtype, result.count)
    known = {buffer: k.constant("table", table) for buffer, table in formula.tables}

    def linked(call: Expr) -> Expr:
        helper = _FUNCTIONS.get(getattr(call.args[0], "value", ""))
        return k.value_of(helper, *call.args[1:], dtype=str(call.ty)) if helper else call

    def instance(value: Expr) -> Expr:
        rules = [(tirx.Var, lambda var: known.get(var, var)), (tvm.ir.Call, linked)]
        return tvm_ffi.structural_map(with_literals_marked(value), rules)

    with _broadcast_loops(k, [each.shape for each in (*layer.operands, result)]) as indices:
        for variable, buffer, index in zip(formula.operands, inputs, indices, strict=False):
            known[variable] = k.let("x", buffer[index].astype(str(variable.ty)))
        for variable, value in formula.steps:
            known[variable] = k.let(variable.name, instance(value))
        k.store(output, indices[-1], instance(formula.result))
    return k.finish(layer.name, "portable")


def elementwise_cycles(layer: Elementwise, hardware: Hardware) -> float:
    (operations, calls), (result,) = layer.formula.operations(), layer.results
    return loop_cycles(hardware, result.count, operations, result.dtype, calls)


@contextlib.contextmanager
def _broadcast_loops(k: KernelBuilder, shapes: Sequence[Shape]) -> Iterator[list[Expr]]:
    """Loops over the last shape, and yields a flat index into each of them."""
    full = shapes[-1]
    aligned = [(1,) * (len(full) - len(shape)) + shape for shape in shapes]
    loops: list[tuple[int, list[bool]]] = []  # an extent, and which operands move along it
    for axis, size in enumerate(full):
        moves = [shape[axis] > 1 for shape in aligned]
        if loops and loops[-1][1] == moves:
            loops[-1] = (loops[-1][0] * size, moves)
        elif size > 1:
            loops.append((size, moves))
    with contextlib.ExitStack() as nest:
        indices: list[Expr] = [0] * len(shapes)
        for extent, moves in loops:
            i = nest.enter_context(k.loop("i", extent))
            indices = [
                old * extent + i if m else old for old, m in zip(indices, moves, strict=True)
            ]
        yield indices
