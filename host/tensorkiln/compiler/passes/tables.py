"""A chain of elementwise layers on one int8 tensor becomes one table."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tensorkiln.compiler.ir.fixed_point import multiply_q31, shift_rounded
from tensorkiln.compiler.ir.formula import Formula
from tensorkiln.compiler.ir.graph import Expr, Graph, Node, Origins, Tensor
from tensorkiln.compiler.ir.layers import Elementwise
from tensorkiln.compiler.passes.lowering import lookup
from tensorkiln.tensors import Array

_LEAST_ELEMENTS = 256  # below which the table is not worth its flash
_LEAST_OPERATIONS = 4
_MANY_CALLS = 8  # whose code is longer than the table
_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.RShift: operator.rshift,
    tirx.LShift: operator.lshift,
    tirx.BitwiseAnd: operator.and_,
}


def _rescaled(total: Array, bias: Array, multiplier: Array, shift: Array) -> Any:
    scaled = (total + bias << np.maximum(shift, 0)).astype(np.int32).astype(np.int64)
    return shift_rounded(multiply_q31(scaled, multiplier), np.maximum(-shift, 0))


_CALLS: dict[str, Callable[..., Any]] = {
    "headroom": lambda positive: 31 - np.frexp(positive)[1],
    "rescale": _rescaled,
}


def tabulate(graph: Graph) -> Graph:
    # For each tensor that is a function of another: that one, the values, and the nodes between.
    known: dict[Tensor, tuple[Tensor, Array, Origins]] = {}
    readers, nodes = graph.readers(), list[Node]()
    for node in graph.nodes:
        nodes.append(node)
        layer = node.operation
        if not isinstance(layer, Elementwise) or layer.dtype != "int8":
            continue
        varying = [each for each in node.inputs if each.data is None or each.count > 1]
        sources = {t: known.get(t, (t, lookup.CODES, ())) for t in varying}
        roots = {root for root, _, _ in sources.values()}
        if len(roots) != 1 or (root := roots.pop()).dtype != "int8" or root.data is not None:
            continue
        operands = [sources[t][1] if t in sources else t.known.ravel() for t in node.inputs]
        operations, calls = layer.formula.operations()
        is_broadcast = any(
            each.count not in (1, node.result.count) for each in (root, *node.inputs)
        )
        is_small = root.count < _LEAST_ELEMENTS and calls < _MANY_CALLS
        if is_broadcast or is_small or (values := _evaluated(layer.formula, operands)) is None:
            continue
        inner = (
            o for t, (_, _, origins) in sources.items() if len(readers[t]) == 1 for o in origins
        )
        origins = tuple(dict.fromkeys([*inner, *node.origins]))
        known[node.result] = root, values, origins
        if list(sources) != [root] or calls or operations > _LEAST_OPERATIONS:
            recipe = lookup.table(values.astype(np.int8))
            table = Elementwise.of("lookup", recipe, (root.like(node.result.shape),), "int8")
            nodes[-1] = Node(table, (root,), node.outputs, origins)
    return replace(graph, nodes=nodes).pruned()


def _evaluated(formula: Formula, operands: list[Array]) -> Array | None:
    """None for a formula with more than plain integer arithmetic."""
    values = dict(zip(formula.operands, operands, strict=True)) | dict(formula.tables)

    def value_of(node: Expr) -> Any:
        if "float" in str(node.ty):
            raise KeyError(node)
        if isinstance(node, tirx.IntImm):
            result = node.value
        elif isinstance(node, tirx.Var):
            result = values[node]
        elif isinstance(node, tirx.Cast):
            result = value_of(node.value)
        elif isinstance(node, tirx.Select):
            result = np.where(*map(value_of, (node.condition, node.true_value, node.false_value)))
        elif isinstance(node, tvm.ir.TensorLoad):
            result = values[node.source][value_of(node.indices[0])]
        elif isinstance(node, tvm.ir.Call):
            result = _CALLS[getattr(node.args[0], "value", "")](*map(value_of, node.args[1:]))
        else:
            result = _BINARY[type(node)](value_of(node.a), value_of(node.b))
        return np.asarray(result).astype(str(node.ty)).astype(np.int64)

    try:
        for variable, value in formula.steps:
            values[variable] = value_of(value)
        return np.broadcast_to(value_of(formula.result), lookup.CODES.shape)
    except KeyError:
        return None
