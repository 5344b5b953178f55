"""The sum of two int8 tensors, by one product and one entry of a table."""

from collections.abc import Sequence

from tensorkiln.compiler.ir.graph import Expr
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

    def emit(indices: Sequence[Expr]) -> None:
        """Loads come together, to overlap in the pipeline."""
        pairs = [(k.let("a", wide(a[i])), k.let("b", wide(b[i].astype("uint8")))) for i in indices]
        terms = [(x, k.let("term", table[y])) for x, y in pairs]
        for i, (x, term) in zip(indices, terms, strict=True):
            k.put(result + i, limited(k, x * layer.slope + term >> layer.shift, layer.output))

    turns, rest = divmod(layer.count, 4)
    if turns:
        with k.loop("i", turns) as turn:
            emit([4 * turn + lane for lane in range(4)])
    emit(range(layer.count - rest, layer.count))
    return k.finish("add", "a product and a table")
