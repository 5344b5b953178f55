"""Finds the reductions of tensors that are not worth storing."""

from tensorkiln.compiler.ir.graph import Graph, Tensor
from tensorkiln.compiler.ir.operators import Pointwise, Reduce

_LEAST_GROWTH = 4


def reductions_of_broadcasts(graph: Graph) -> set[Tensor]:
    """Their results. The distances to stored samples are such sums, over differences that would
    take as much RAM as the samples take flash. TVM fuses the two, which a layer cannot."""
    readers, grown = graph.readers(), set[Tensor]()
    for node in graph.nodes:
        if isinstance(node.operation, Pointwise) and len(readers[node.result]) == 1:
            stored = [t.count for t in node.inputs if t.data is None and t not in grown]
            if node.result.is_float and _LEAST_GROWTH * max(stored, default=0) <= node.result.count:
                grown.add(node.result)
    reductions = (node for node in graph.nodes if isinstance(node.operation, Reduce))
    return {node.result for node in reductions if node.source in grown}
