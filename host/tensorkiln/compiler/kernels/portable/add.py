"""The sum of two int8 tensors, by one product and one entry of a table."""

from tensorkiln.compiler.ir.layers import TabledAdd
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.portable.results import limited
from tensorkiln.compiler.kernels.program import Kernel


def add_tensors(k: KernelBuilder, layer: TabledAdd) -> list[Place]:
    """The operands, the result and the table."""
    tensors = [k.tensor(name, "int8", layer.count) for name in ("input", "other", "output")]
    return list(map(Place, [*tensors, k.constant("table", layer.table)]))


def add(layer: TabledAdd) -> Kernel:
    k = KernelBuilder()
    a, b, result, table = add_tensors(k, layer)
    for i in k.unrolled("i", layer.count, by=4):
        total = wide(a[i]) * layer.slope + table[wide(b[i].astype("uint8"))]
        k.put(result + i, limited(k, total >> layer.shift, layer.output))
    return k.finish("add", "a product and a table")
