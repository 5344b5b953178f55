"""A float product or sum takes in the bias and the activation that follow it.

TFLite's converter has done this already. ONNX leaves them as nodes of their own.
"""

from dataclasses import replace

import numpy as np

from tensorkiln.compiler.ir.builder import Builder, rewritten
from tensorkiln.compiler.ir.graph import UNLIMITED, Graph, Node, Tensor
from tensorkiln.compiler.ir.operators import Convolution, Dense, MatMul, Pointwise

_LIMITABLE = ("add", "multiply", "subtract")


def fuse_epilogues(graph: Graph) -> Graph:
    graph = rewritten(graph, _as_dense)
    readers, nodes = graph.readers(), dict[Tensor | Node, Node]()  # by the first result
    for node in graph.nodes:
        for source in node.inputs:
            is_private = source in nodes and len(readers[source]) == 1
            if is_private and (longer := _extended(nodes[source], node)):
                origins = tuple(dict.fromkeys(longer.origins + node.origins))
                node = replace(longer, outputs=node.outputs, origins=origins)
                del nodes[source]
                break
        nodes[node.result if node.outputs else node] = node
    return replace(graph, nodes=list(nodes.values()))


def _as_dense(builder: Builder, node: Node) -> list[Tensor] | None:
    if not isinstance(node.operation, MatMul) or node.result.dtype != "float32":
        return None
    source, weights = node.inputs
    if weights.data is None or len(weights.shape) != 2:
        return None
    return [builder.add(Dense(), [source, builder.transpose(weights, (1, 0))], node.result)]


def _extended(node: Node, reader: Node) -> Node | None:
    """The node that also does what its one reader does."""
    first, second = node.operation, reader.operation
    is_weighted = isinstance(first, Convolution | Dense)
    is_limitable = is_weighted or (isinstance(first, Pointwise) and first.function in _LIMITABLE)
    if not (is_limitable and isinstance(second, Pointwise) and first.limits == UNLIMITED):
        return None
    if {node.result.dtype, reader.result.dtype} != {"float32"}:
        return None
    limited = replace(node, operation=replace(first, limits=second.limits))
    if second.function == "clip":
        return limited
    if not is_weighted or second.function != "add" or len(node.inputs) > 2:
        return None
    addend, shape = reader.inputs[reader.source is node.result], [1] * len(node.result.shape)
    axis = 1 if isinstance(first, Convolution) and first.channels_first else -1
    shape[axis] = filters = node.inputs[1].shape[0]
    if addend.data is None or np.broadcast_shapes(addend.shape, shape) != tuple(shape):
        return None
    bias = Tensor.constant(np.broadcast_to(addend.data, shape).reshape(filters))
    return replace(limited, inputs=(*node.inputs, bias))
