"""The sum of two int8 tensors, by one product and one entry of a table."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.layers import RescaledAdd, TabledAdd
from tensorkiln.compiler.ir.trained import Trained
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.portable.arithmetic import MULTIPLY_HIGH
from tensorkiln.compiler.kernels.portable.results import limited
from tensorkiln.compiler.kernels.program import Kernel


def add_tensors(k: KernelBuilder, layer: TabledAdd) -> list[Place]:
    """The operands, the result and the table."""
    tensors = [k.tensor(name, "int8", layer.count) for name in ("input", "other", "output")]
    return list(map(Place, [*tensors, k.constant("table", layer.table)]))


def add(layer: TabledAdd) -> Kernel:
    k = KernelBuilder()
    a, b, result, table = add_tensors(k, layer)

    def emit(indices: Sequence[Expr]) -> None:
        """Loads come together, to overlap in the pipeline."""
        pairs = [(k.let("a", wide(a[i])), k.let("b", wide(b[i].astype("uint8")))) for i in indices]
        terms = [(x, k.let("term", table[y])) for x, y in pairs]
        for i, (x, term) in zip(indices, terms, strict=True):
            k.put(result + i, limited(k, x * layer.slope + term >> layer.shift, layer.output))

    for group in k.in_groups("i", layer.count, 4):
        emit(group)
    return k.finish("add", "a product and a table")


def rescaled_add(layer: RescaledAdd) -> Kernel:
    """Both roundings are one shift, as for the bounded sums of a convolution."""
    k = KernelBuilder()
    a, b, result, table = add_tensors(k, replace(layer, table=4 * layer.table))
    numbers = {
        "multiplier": layer.slope,
        "rounding": 1 + 2**layer.shift,
        "shift": layer.shift + 1,
        "zero_point": layer.output.zero_point,
    }
    multiplier, rounding, shift, zero = (
        k.let(name, tirx.convert(Trained(int(number)))) for name, number in numbers.items()
    )

    def emit(indices: Sequence[Expr]) -> None:
        for i in indices:
            x, y = (wide(codes[i].astype("uint8")) for codes in (a, b))
            total = k.let("total", table[x] + table[y + 256])
            rounded = k.value_of(MULTIPLY_HIGH, total, multiplier) + rounding + (total >> 31) * 2
            k.put(result + i, limited(k, (rounded >> shift) + zero, layer.output))

    for group in k.in_groups("i", layer.count, 4):
        emit(group)
    return k.finish("add", "two tables and a product")
