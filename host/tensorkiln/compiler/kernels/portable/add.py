"""The sum of two int8 tensors, by one product and one entry of a table."""

from dataclasses import replace

from tvm import tirx

from tensorkiln.compiler.ir.layers import RescaledAdd, TabledAdd
from tensorkiln.compiler.ir.trained import Trained
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.portable.arithmetic import MULTIPLY_HIGH
from tensorkiln.compiler.kernels.portable.results import limited
from tensorkiln.compiler.kernels.program import Kernel


def add_tensors(k: KernelBuilder, layer: TabledAdd) -> list[Place]:
    """The operands, the result and the table."""
    return [*k.tensors(layer, "input", "other", "output"), Place(k.constant("table", layer.table))]


def add(layer: TabledAdd) -> Kernel:
    k = KernelBuilder()
    a, b, result, table = add_tensors(k, layer)
    for indices in k.in_groups("i", layer.count, 4):
        pairs = [(k.let("a", wide(a[i])), k.let("b", wide(b[i].astype("uint8")))) for i in indices]
        terms = [(x, k.let("term", table[y])) for x, y in pairs]
        for i, (x, term) in zip(indices, terms, strict=True):
            k.put(result + i, limited(k, x * layer.slope + term >> layer.shift, layer.output))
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
    for i in k.unrolled("i", layer.count, 4):
        x, y = (wide(codes[i].astype("uint8")) for codes in (a, b))
        total = k.let("total", table[x] + table[y + 256])
        rounded = k.value_of(MULTIPLY_HIGH, total, multiplier) + rounding + (total >> 31) * 2
        k.put(result + i, limited(k, (rounded >> shift) + zero, layer.output))
    return k.finish("add", "two tables and a product")
