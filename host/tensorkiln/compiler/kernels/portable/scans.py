"""Running sums in one pass, and the top k by a heap of k."""

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.scans import RunningSum, Top
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder
from tensorkiln.compiler.kernels.portable.heap import Heap, ascending, descending
from tensorkiln.compiler.kernels.program import Kernel


def running_sum(layer: RunningSum) -> Kernel:
    k = KernelBuilder()
    source, result = k.tensors(layer)
    with k.loop("outer", layer.outer) as outer, k.loop("inner", layer.inner) as inner:
        total = k.variable("sum", 0, layer.dtype)
        with k.loop("i", layer.length) as i:
            along = layer.length - 1 - i if layer.reverse else i
            at = k.let("at", (outer * layer.length + along) * layer.inner + inner)
            before = k.let("before", total[0])
            k.store(total, 0, total[0] + source[at])
            k.put(result + at, before if layer.exclusive else total[0])
    return k.finish("cumsum", "one pass")


def top(layer: Top) -> Kernel:
    k = KernelBuilder()
    source, values, indices = k.tensors(layer, "input", "values", "indices")
    with k.loop("outer", layer.outer) as outer, k.loop("inner", layer.inner) as inner:

        def value(i: Expr) -> Expr:
            return source[(outer * layer.length + i) * layer.inner + inner]

        is_worse = (descending if layer.largest else ascending)(value)
        best = Heap(k, layer.count, layer.length, lambda a, b: is_worse(b, a))  # worst on top
        best.keep_last(layer.count, layer.length)
        with k.as_long_as(best.size > 0):
            index = best.pop("index")
            at = k.let("at", (outer * layer.count + best.size) * layer.inner + inner)
            k.put(values + at, value(index))
            k.put(indices + at, index)
    return k.finish("top_k", "a heap of the best so far")
