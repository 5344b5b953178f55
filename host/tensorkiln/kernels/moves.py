"""The small kernels that hold loops and state together."""

from tensorkiln.kernels.builder import KernelBuilder, Place
from tensorkiln.kernels.movers import Mover
from tensorkiln.kernels.program import Kernel


def copy_kernel(dtype: str, count: int) -> Kernel:
    k = KernelBuilder()
    source, result = k.tensor("input", dtype, count), k.tensor("output", dtype, count)
    Mover().copy(k, Place(result), Place(source), count)
    return k.finish("copy", "memcpy")


def stack_kernel(dtype: str, count: int, turns: int) -> Kernel:
    """Puts one turn's slice in its place."""
    k = KernelBuilder()
    source, turn = k.tensor("input", dtype, count), k.tensor("turn", "int32", 1)
    result = k.tensor("output", dtype, count * turns)
    Mover().copy(k, Place(result, turn[0] * count), Place(source), count)
    return k.finish("stack", "memcpy")


def counter_kernel(is_start: bool) -> Kernel:
    k = KernelBuilder()
    turn = k.tensor("turn", "int32", 1)
    k.store(turn, 0, 0 if is_start else turn[0] + 1)
    return k.finish("first_turn" if is_start else "next_turn", "a counter")
