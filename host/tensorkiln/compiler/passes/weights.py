"""Stores float weights in 16 bits, if the user asks for that. Kernels widen them as they read."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from tensorkiln.compiler.ir.graph import Graph, Node, Tensor
from tensorkiln.compiler.ir.layers import Fused
from tensorkiln.compiler.ir.window_layers import FloatConv
from tensorkiln.errors import UnsupportedError
from tensorkiln.tensors import Array


def store_weights(graph: Graph, dtype: str | None) -> Graph:
    if not dtype:
        return graph
    problems: list[tuple[str, str]] = []

    def narrowed(node: Node, data: Array) -> Array:
        is_matrix = sum(size > 1 for size in data.shape) > 1 or data.size >= 1024
        if data.dtype != np.float32 or not is_matrix:  # biases are few, and want their precision
            return data
        with np.errstate(over="ignore"):
            small = data.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else np.float16)
        beyond = data[~np.isfinite(small.astype(np.float32))]
        for weight in beyond[np.isfinite(beyond)][:1]:
            problems.extend(
                (str(o), f"{dtype} cannot hold its weight {weight:g}") for o in node.origins
            )
        return data if beyond.size else small

    def stored(node: Node, tensor: Tensor) -> Tensor:
        if tensor.data is None or tensor.stored:
            return tensor
        small = narrowed(node, tensor.data)
        return tensor if small is tensor.data else Tensor.constant(small).widened()

    def rewritten(node: Node) -> Node:
        layer = node.operation
        if isinstance(layer, FloatConv):
            return replace(node, operation=replace(layer, weights=narrowed(node, layer.weights)))
        if isinstance(layer, Fused):
            inputs = tuple(stored(node, each) for each in node.inputs)
            return replace(node, operation=replace(layer, inputs=inputs), inputs=inputs)
        return node

    nodes = list(map(rewritten, graph.nodes))
    if problems:
        raise UnsupportedError.listing(problems)
    return replace(graph, nodes=nodes)
