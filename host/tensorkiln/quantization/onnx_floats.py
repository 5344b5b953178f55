"""Keeps the inputs of float layers exact.

If one reader of a tensor is quantized, ONNX Runtime rounds it for the float readers too.
"""

import onnx


def unshare_constants(graph: onnx.GraphProto, in_float: set[str]) -> None:
    """Before quantizing, gives the nodes `in_float` their own copies of shared constants."""
    quantized = {name for node in graph.node if node.name not in in_float for name in node.input}
    exact = {name for node in graph.node if node.name in in_float for name in node.input}
    copies = {}
    for tensor in list(graph.initializer):
        if tensor.name in quantized and tensor.name in exact and tensor.data_type == tensor.FLOAT:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = copies[tensor.name] = f"{tensor.name}_float"
    for node in (node for node in graph.node if node.name in in_float):
        node.input[:] = [copies.get(name, name) for name in node.input]


def keep_floats_exact(graph: onnx.GraphProto, in_float: set[str]) -> None:
    """After quantizing, lets the nodes `in_float` and the outputs bypass needless Q/DQ pairs."""
    makers = {name: node for node in graph.node for name in node.output}
    inputs, exact = {value.name for value in graph.input}, {}
    for node in (node for node in graph.node if node.op_type == "DequantizeLinear"):
        source = node.output[0]
        while source in makers and makers[source].op_type in ("DequantizeLinear", "QuantizeLinear"):
            source = makers[source].input[0]
        if source in inputs or (source in makers and makers[source].name in in_float):
            exact[node.output[0]] = source
    for node in (node for node in graph.node if node.name in in_float):
        node.input[:] = [exact.get(name, name) for name in node.input]
    swaps = {v.name: exact[v.name] for v in graph.output if exact.get(v.name) in makers}
    swaps |= {new: old for old, new in swaps.items()}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [swaps.get(name, name) for name in names]
