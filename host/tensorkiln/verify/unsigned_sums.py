"""Keeps ONNX Runtime's integer sums from saturating.

On x86 without VNNI, it adds pairs of 8-bit products in 16 bits unless both factors are unsigned.
Its own remedy needs its optimizer, which changes other answers. Adding 128 to codes and to their
zero point changes no value.
"""

import copy
import itertools
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

from tensorkiln.model_editing.onnx_editor import subgraphs

# By operator: where each factor and its zero point are among the inputs, and the result's.
_PLACES = {
    "QLinearConv": ([(0, 2), (3, 5)], 7),
    "QLinearMatMul": ([(0, 2), (3, 5)], 7),
    "QGemm": ([(0, 2), (3, 5)], 8),
    "ConvInteger": ([(0, 2), (1, 3)], None),
    "MatMulInteger": ([(0, 2), (1, 3)], None),
    "MatMulIntegerToFloat": ([(0, 4), (1, 5)], None),
}
_Type = onnx.TensorProto
_NAMES = (f"unsigned:{index}" for index in itertools.count())


def make_unsigned(graph: onnx.GraphProto, outer: dict[str, int] | None = None) -> None:
    types = (outer or {}) | {tensor.name: tensor.data_type for tensor in graph.initializer}
    types |= {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    types |= {
        n.output[0]: n.attribute[0].t.data_type for n in graph.node if n.op_type == "Constant"
    }
    nodes: list[onnx.NodeProto] = []

    def emit(operator: str, *inputs: str, result: str = "", **attributes: Any) -> str:
        nodes.append(make_node(operator, inputs, [result or next(_NAMES)], **attributes))
        return str(nodes[-1].output[0])

    def constant(value: int, dtype: str) -> str:
        return emit("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def shifted(codes: str, by: int, result: str = "") -> str:
        total = emit("Add", emit("Cast", codes, to=_Type.INT32), constant(by, "int32"))
        return emit("Cast", total, to=_Type.UINT8 if by > 0 else _Type.INT8, result=result)

    for node in map(copy.deepcopy, graph.node):
        for body in subgraphs(node):
            make_unsigned(body, types)
        factors, result_zero = _PLACES.get(node.op_type, ([], None))
        for codes, zero in factors:
            node.input.extend([""] * (zero + 1 - len(node.input)))
            if _Type.INT8 in (types.get(node.input[codes]), types.get(node.input[zero])):
                node.input[codes] = shifted(node.input[codes], 128)
                given = node.input[zero]
                node.input[zero] = shifted(given, 128) if given else constant(128, "uint8")
        zero_name = "".join(node.input[result_zero : result_zero + 1]) if result_zero else ""
        if result_zero and types.get(zero_name) == _Type.INT8:
            node.input[result_zero] = shifted(zero_name, 128)
            result, node.output[0] = node.output[0], next(_NAMES)
            nodes.append(node)
            shifted(node.output[0], -128, result)
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
