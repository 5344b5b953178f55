"""Works out nodes on constants and shapes at once, so that what follows can rely on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tensorkiln.compiler.ir.graph import Tensor, require
from tensorkiln.model_file import MAX_ELEMENTS
from tensorkiln.tensors import Array

_OF_SHAPES = ("Shape", "Size")
# In older opsets, ONNX's evaluator trains the first, and applies the others along one axis only.
_EVALUATED_SINCE = {"BatchNormalization": 14, "Hardmax": 13, "LogSoftmax": 13, "Softmax": 13}
_NOT_CONSTANT = ("Bernoulli", "Dropout", "Loop", "Multinomial", "Random", "Scan", "Sequence")


def folded(node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> list[Array] | None:
    if node.domain not in ("", "ai.onnx") or node.op_type.startswith(_NOT_CONSTANT):
        return None
    if opset < _EVALUATED_SINCE.get(node.op_type, 0):
        return None
    arrays = [value.data if isinstance(value, Tensor) else None for value in inputs]
    if node.op_type in _OF_SHAPES:
        arrays = [np.broadcast_to(False, inputs[0].shape)]
    if any(name and array is None for name, array in zip(node.input, arrays, strict=True)):
        return None
    if node.op_type in ("ConstantOfShape", "Expand", "Tile") and (sizes := arrays[-1]) is not None:
        require(np.prod(sizes, dtype=float) <= MAX_ELEMENTS, "its result is too large")
    results = _evaluate(node, arrays, opset)
    return results if all(isinstance(result, np.ndarray) for result in results) else None


def _evaluate(node: onnx.NodeProto, arrays: Sequence[Any], opset: int) -> list[Any]:
    given = {name: array for name, array in zip(node.input, arrays, strict=True) if name}
    # ONNX's evaluator knows these two only from opset 19 on, where they mean the same.
    opset = max(opset, 19) if node.op_type.endswith("uantizeLinear") else opset
    ends = (
        [onnx.ValueInfoProto(name=name) for name in names if name] for names in (given, node.output)
    )
    graph = onnx.helper.make_graph([node], "node", next(ends), next(ends))
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, given)
    return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]
