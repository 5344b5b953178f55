"""Neighbouring float operators on single values become one Elementwise layer, which can stream.

Those beside any other operator are left for TVM to fuse with that.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvm import tirx

from tensorkiln.compiler.ir.formula import FormulaBuilder, clamp
from tensorkiln.compiler.ir.graph import Expr, Graph, Node, Tensor
from tensorkiln.compiler.ir.layers import Elementwise, Layer
from tensorkiln.compiler.ir.operators import Pointwise


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


def _library(name: str) -> Callable[..., Expr]:
    return lambda *x: tirx.call_pure_extern("float32", name, *x)


def _below_zero(x: Expr, value: Expr) -> Expr:
    return tirx.Select(x < 0, value, x)


_EXP, _ERF, _SQRT = map(_library, ("exp", "erf", "sqrt"))
# TIR's constructors, since its operators fold x * 0 and the like, which is false for floats.
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "abs": _library("fabs"),
    "add": tirx.Add,
    "clip": lambda x: x,
    "divide": tirx.Div,
    "elu": lambda x: _below_zero(x, _EXP(x) - 1),
    "hard_swish": lambda x: x * clamp(x + 3, 0, 6) * _number(1 / 6),
    "leaky_relu": lambda x, slope: _below_zero(x, tirx.Mul(x, _number(slope))),
    "maximum": tirx.Max,
    "minimum": tirx.Min,
    "multiply": tirx.Mul,
    "negative": lambda x: x * _number(-1),
    "nn.gelu": lambda x: x * (_ERF(x * _number(math.sqrt(0.5))) * 0.5 + 0.5),
    "prelu": lambda x, slope: _below_zero(x, tirx.Mul(x, slope)),
    "rsqrt": lambda x: 1 / _SQRT(x),
    "sigmoid": lambda x: 1 / (1 + _EXP(x * _number(-1))),
    "square": lambda x: x * x,
    "squared_difference": lambda a, b: tirx.Sub(a, b) * tirx.Sub(a, b),
    "subtract": tirx.Sub,
    **{name: _library(name) for name in ("erf", "exp", "log", "sqrt", "tanh")},
}


def fuse_float_formulas(graph: Graph) -> Graph:
    readers, ours = graph.readers(), _apart_from_other_operators(graph)
    roots: dict[Node, Node] = {}  # the last node of each one's group
    groups: dict[Node, list[Node]] = {}
    for node in (each for each in reversed(graph.nodes) if each in ours):
        root, *others = {reader and roots.get(reader) for reader in readers[node.result]}
        joins = root and not others and root.result.shape == node.result.shape
        roots[node] = root = root if root and joins else node
        groups.setdefault(root, []).insert(0, node)
    kept = (node for node in graph.nodes if roots.get(node, node) is node)
    return replace(graph, nodes=[_as_layer(groups[n]) if n in groups else n for n in kept])


def _has_formula(node: Node) -> bool:
    are_float = all(each.dtype == "float32" and each.count for each in node.inputs + node.outputs)
    is_listed = isinstance(node.operation, Pointwise) and node.operation.function in _FUNCTIONS
    return are_float and is_listed and any(each.data is None for each in node.inputs)


def _apart_from_other_operators(graph: Graph) -> set[Node]:
    producers, readers = graph.producers(), graph.readers()
    ours = set(filter(_has_formula, graph.nodes))
    others = [n for n in graph.nodes if n not in ours and not isinstance(n.operation, Layer)]
    while others:
        node = others.pop()
        around = [*map(producers.get, node.inputs), *(r for t in node.outputs for r in readers[t])]
        others += (taken := ours.intersection(around))
        ours -= taken
    return ours


def _as_layer(nodes: list[Node]) -> Node:
    made = {node.result for node in nodes}
    outer = dict.fromkeys(each for node in nodes for each in node.inputs if each not in made)
    scalars = {t: _number(t.known.item()) for t in outer if t.data is not None and t.count == 1}
    inputs = tuple(each for each in outer if each not in scalars)

    def recipe(m: FormulaBuilder, *operands: Expr) -> Expr:
        values: dict[Tensor, Any] = scalars | dict(zip(inputs, operands, strict=True))
        for node in nodes:
            operator, arguments = node.operation, map(values.get, node.inputs)
            value = m.let("value", _FUNCTIONS[operator.function](*arguments, *operator.parameters))
            values[node.result] = m.let("value", clamp(value, *operator.limits))
        return values[nodes[-1].result]

    origins = tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))
    name = "_".join(origin.operator.lower() for origin in origins[:3])
    return Node(Elementwise.of(name, recipe, inputs, "float32"), inputs, nodes[-1].outputs, origins)
