"""Replaces known parts of a tensor, in place where the planner lays the result over it."""

import contextlib

import numpy as np

from tensorkiln.compiler.ir.layers import Overwrite
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, wide
from tensorkiln.compiler.kernels.program import Helper, Kernel
from tensorkiln.tensors import Array

_APART = Helper(
    "are_apart",
    """\
$inline bool $self(const void *a, const void *b) {
    return a != b;
}""",
)


def overwrite(layer: Overwrite) -> Kernel:
    k, whole = KernelBuilder(), layer.operands[0]
    source, updates, result = k.tensors(layer, "input", "updates", "output")
    with k.when(k.value_of(_APART, source.pointer(), result.pointer(0), dtype="bool")):
        for i in k.unrolled("i", whole.count, 4):
            k.put(result + i, source[i])
    starts, steps = _as_loops(layer.starts)
    run = layer.length * (steps.pop()[0] if steps and steps[-1][1] == layer.length else 1)
    table = starts
    if len(starts) > 1:
        table = k.constant("starts", starts.astype(np.min_scalar_type(whole.count)))
    with contextlib.ExitStack() as loops:
        done = loops.enter_context(k.loop("part", len(starts)))
        result += k.let("start", wide(table[done]) if len(starts) > 1 else int(starts[0]))
        for turns, stride in steps:
            turn = loops.enter_context(k.loop("turn", turns))
            result, done = result + turn * stride, done * turns + turn
        for i in k.unrolled("i", run, 4):
            k.put(result + i, updates[done * run + i])
    return k.finish("overwrite", "copies into place")


def _as_loops(starts: Array) -> tuple[Array, list[tuple[int, int]]]:
    """The starts that follow no pattern, and the turns and strides of loops from each of them."""
    steps: list[tuple[int, int]] = []
    while len(starts) > 1:
        gaps = np.diff(starts)
        breaks = np.flatnonzero(gaps != gaps[0]) + 1
        turns = int(np.gcd.reduce([len(starts), *breaks]))
        if turns == 1:
            break
        starts, steps = starts[::turns], [(turns, int(gaps[0])), *steps]
    return starts, steps
