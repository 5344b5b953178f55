"""The Scan with which skl2onnx measures the distance to each stored sample.

Its state is the query, which never changes, so all turns can run at once along a new first axis.
"""

from typing import Any

import numpy as np
import onnx

from tensorkiln.compiler.importers.onnx.expansions import Expansion, attributes_of
from tensorkiln.compiler.ir.graph import require

_ON_ELEMENTS = ("Abs", "Add", "Div", "Identity", "Mul", "Neg", "Pow", "Sqrt", "Sub")
_REDUCTIONS = ("ReduceMax", "ReduceSum", "ReduceSumSquare")
_UNSUPPORTED = "only the Scan that measures distances to stored samples is supported"


def scan(s: Expansion) -> tuple[str, str]:
    body, (query, samples, more) = s.attributes["body"], s.inputs[:3]
    is_plain = not any(
        any(value) for name, value in s.attributes.items() if name.startswith("scan")
    )
    require(
        is_plain and s.attributes["num_scan_inputs"] == 1 and samples and not more, _UNSUPPORTED
    )
    require((s.rank_of(query), s.rank_of(samples), len(body.output)) == (2, 2, 2), _UNSUPPORTED)
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in body.initializer}
    state, sample = (value.name for value in body.input)
    names = {state: query, sample: s("Unsqueeze", samples, s.constant([1], np.int64))}
    ranks = {state: 2, sample: 1}  # as the body sees them
    for node in body.node:
        (result,), attributes = node.output, attributes_of(node)
        require(all(name in names or name in constants for name in node.input), _UNSUPPORTED)
        ranks[result] = max(ranks.get(name, 0) for name in node.input)
        if node.op_type in _REDUCTIONS:
            axes: Any = attributes.get("axes", constants.get(node.input[-1], []))
            require(ranks[result] == 2 and list(axes) in ([1], [-1]), _UNSUPPORTED)
            require(not attributes.get("keepdims", 1), _UNSUPPORTED)
            last = s.constant([-1], np.int64)
            names[result], ranks[result] = (
                s(node.op_type, names[node.input[0]], last, keepdims=0),
                1,
            )
            continue
        given = [constants[name] for name in node.input if name not in names]
        is_reduced = {ranks[name] == 1 and name != sample for name in node.input if name in names}
        require(node.op_type in _ON_ELEMENTS and len(is_reduced) == 1, _UNSUPPORTED)
        require(all(each.size == 1 and each.ndim <= 1 for each in given), _UNSUPPORTED)
        inputs = [
            names.get(name) or s.constant(constants[name], constants[name].dtype.type)
            for name in node.input
        ]
        names[result] = inputs[0] if node.op_type == "Identity" else s(node.op_type, *inputs)
    following, distance = (value.name for value in body.output)
    require(names.get(following) == query and ranks.get(distance) == 1, _UNSUPPORTED)
    return query, names[distance]
