"""Marks what an update may replace, so that lowering rules and kernels keep it out of the code."""

from dataclasses import replace
from functools import cache

from tensorkiln.compiler.ir.graph import Graph, Node, Tensor
from tensorkiln.compiler.ir.layers import Layer


def mark_quantizations(graph: Graph) -> Graph:
    """Before the lowering. Weights get eight bits, since the next ones may not fit four."""

    @cache
    def marked(tensor: Tensor) -> Tensor:
        if tensor.stored:
            return replace(tensor, stored=marked(tensor.stored))
        if not tensor.quantization:
            return tensor
        return replace(tensor, quantization=replace(tensor.quantization, bits=8, is_updatable=True))

    nodes = [
        replace(
            node, inputs=tuple(map(marked, node.inputs)), outputs=tuple(map(marked, node.outputs))
        )
        for node in graph.nodes
    ]
    return Graph(nodes, list(map(marked, graph.inputs)), list(map(marked, graph.outputs)))


def mark_layers(graph: Graph) -> Graph:
    """After the last pass that makes layers."""

    def marked(node: Node) -> Node:
        assert isinstance(node.operation, Layer)
        return replace(node, operation=replace(node.operation, is_updatable=True))

    return replace(graph, nodes=list(map(marked, graph.nodes)))
