"""What makes ONNX Runtime a fair reference for trees, encoders and support vector machines."""

from typing import Any

import numpy as np
import onnx
from onnx.helper import get_attribute_value, make_node

from tensorkiln.model_editing.onnx_editor import all_nodes
from tensorkiln.model_file import ModelFile

_FOR_NAN = np.float32(1.2345679e-37)  # a key that no data has
_OF_OFFSET = 1e-5


def follow_specification(graph: Any) -> None:
    """Spells out the two cases in which ONNX Runtime departs from it."""
    nodes = [each for node in graph.node for each in _spelled_out(node)]
    del graph.node[:]
    graph.node.extend(nodes)


def cancellation(model: ModelFile) -> float:
    """The rounding of an SVM's score, which near the margin is a sum less an offset as large."""
    nodes = all_nodes(model.load_onnx().graph)
    offsets = (_attributes(node).get("rho", []) for node in nodes if node.op_type.startswith("SVM"))
    return _OF_OFFSET * max((abs(each) for listed in offsets for each in listed), default=0.0)


def _spelled_out(original: onnx.NodeProto) -> list[onnx.NodeProto]:
    node = onnx.NodeProto()
    node.CopyFrom(original)
    if node.op_type == "TreeEnsembleClassifier":
        return _with_better_label(node)
    return _with_nan_as_key(node) if node.op_type == "LabelEncoder" else [node]


def _with_better_label(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Where both of two classes are scored, ONNX Runtime looks only at the sign of the second."""
    given, label = _attributes(node), node.output[0]
    names = [name.decode() for name in given.get("classlabels_strings", [])]
    classes = np.array(names, object) if names else np.array(given["classlabels_int64s"], np.int64)
    if len(classes) != 2 or len(set(given["class_ids"])) != 2:
        return [node]
    node.output[0] = f"{label}:by sign"
    return [
        node,
        _constant(f"{label}:classes", classes),
        make_node("ArgMax", [node.output[1]], [f"{label}:best"], axis=1, keepdims=0),
        make_node("Gather", [f"{label}:classes", f"{label}:best"], [label]),
    ]


def _with_nan_as_key(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Before version 4 of the operator, ONNX Runtime matches no key of NaN."""
    keys = next((each.floats for each in node.attribute if each.name == "keys_floats"), None)
    if keys is None or not np.isnan(list(keys)).any():
        return [node]
    keys[:] = np.where(np.isnan(list(keys)), _FOR_NAN, list(keys)).tolist()
    source, name = node.input[0], node.output[0]
    node.input[0] = f"{name}:keys"
    return [
        _constant(f"{name}:for NaN", np.array(_FOR_NAN)),
        make_node("IsNaN", [source], [f"{name}:is NaN"]),
        make_node("Where", [f"{name}:is NaN", f"{name}:for NaN", source], [node.input[0]]),
        node,
    ]


def _constant(name: str, value: Any) -> onnx.NodeProto:
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: get_attribute_value(each) for each in node.attribute}
