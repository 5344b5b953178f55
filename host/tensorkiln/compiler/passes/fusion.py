"""TVM's own graph passes, run so that each fused function still knows the nodes it came from."""

import math
from typing import Any

from tvm import relax
from tvm.relax import transform

from tensorkiln.compiler.importers.graph import (
    Expr,
    Graph,
    Node,
    callee,
    operator_name,
    static_shape,
)
from tensorkiln.compiler.importers.layers import Concat, View
from tensorkiln.errors import UnsupportedError, summary

_RESHAPES = {"relax.expand_dims", "relax.flatten", "relax.reshape", "relax.squeeze"}


def fold_constants(graph: Graph) -> None:
    _apply(
        graph,
        transform.DeadCodeElimination(),
        transform.DecomposeOpsForInference(),
        transform.FoldConstant(),
    )


def remove_dead_code(graph: Graph) -> None:
    _apply(graph, transform.DeadCodeElimination())


def repair_arg_extremes(graph: Graph) -> None:
    """TVM answers -1 when every value is the end of its type, as saturated codes often are."""

    def repaired(binding: Any) -> Expr:
        if operator_name(binding.value) not in ("relax.argmax", "relax.argmin"):
            return binding.value
        return relax.op.maximum(binding.value, relax.const(0, str(binding.var.ty.dtype)))

    graph.rewrite(repaired)


def make_views(graph: Graph) -> None:
    def as_view(binding: Any) -> Expr:
        if operator_name(binding.value) not in _RESHAPES or binding.var.ty.shape is None:
            return binding.value
        return graph.call_layer(View(), binding.value.args[:1], binding.var.ty)

    graph.rewrite(as_view)


def make_concats(graph: Graph) -> None:
    """As layers, so that those that make the pieces can write them straight into place."""

    def as_layer(binding: Any) -> Expr:
        call, result = binding.value, binding.var.ty
        is_concat = operator_name(call) == "relax.concat" and isinstance(call.args[0], relax.Tuple)
        if not is_concat or call.attrs.axis is None or result.shape is None:
            return call
        pieces, axis = list(call.args[0].fields), int(call.attrs.axis)
        lengths = tuple(math.prod(static_shape(piece.ty)[axis:]) for piece in pieces)
        layer = Concat(str(result.dtype), math.prod(static_shape(result)[:axis]), lengths)
        return graph.call_layer(layer, pieces, result)

    graph.rewrite(as_layer)


def fuse(graph: Graph) -> None:
    _apply(graph, transform.LegalizeOps(enable_warning=False))
    _attribute_calls(graph)
    _apply(
        graph,
        transform.DeadCodeElimination(),
        transform.AnnotateTIROpPattern(),
        transform.FuseOps(),
    )
    for name, function in graph.module.functions.items():
        if isinstance(function, relax.Function) and name.name_hint != "main":
            members = [callee(binding.value) for binding in graph.bindings(name.name_hint)]
            nodes = [node for member in members if member for node in graph.origins[member]]
            graph.origins[name.name_hint] = list(dict.fromkeys(nodes))
    _apply(graph, transform.FuseTIR())


def _attribute_calls(graph: Graph) -> None:
    """Give every call a callee of its own, whose name then leads back to the node."""
    # A pass puts the variables that it adds before the one that they help to compute.
    nodes: dict[Expr, list[Node]] = {}
    current: list[Node] = []
    for binding in reversed(list(graph.bindings())):
        if binding.var in graph.producers:
            current = [graph.producers[binding.var]]
        nodes[binding.var] = current
    problems: list[tuple[str, str]] = []

    def attributed(binding: Any) -> Expr:
        value = binding.value
        if operator_name(value) == "relax.call_tir":
            name = f"call{len(graph.origins)}"
            graph.module[name] = graph.module[value.args[0]].with_attr("kiln.call", name)
            own = graph.module.get_global_var(name)
            relax.expr._update_type(own, value.args[0].ty)
            value = relax.Call(value.op, [own, *value.args[1:]], value.attrs, value.ty_args)
        symbol = callee(value)
        if symbol in graph.layers or (symbol and operator_name(value) == "relax.call_tir"):
            graph.origins.setdefault(symbol, nodes[binding.var])
        elif isinstance(value, relax.Call) or isinstance(binding, relax.MatchCast):
            reason = "TVM cannot lower it to loops of a fixed size"
            problems.extend((str(node), reason) for node in nodes[binding.var])
        return value

    graph.rewrite(attributed)
    if problems:
        raise UnsupportedError.listing(dict.fromkeys(problems))


def _apply(graph: Graph, *passes: Any) -> None:
    for step in passes:
        try:
            graph.module = step(graph.module)
        except Exception as error:  # errors cross TVM's FFI as any built-in type
            if problems := _illegal_calls(graph):
                raise UnsupportedError.listing(problems) from error
            message = f"TVM's {step.info.name} pass fails on this model: {summary(error)}"
            raise UnsupportedError(message) from error


def _illegal_calls(graph: Graph) -> list[tuple[str, str]]:
    """A pass stops at its first failure and does not say where, so each call is tried alone."""
    problems, builder = [], relax.BlockBuilder()
    for binding in graph.bindings():
        if operator_name(binding.value) and binding.var in graph.producers:
            legalize = binding.value.op.get_attr("FLegalize") or (lambda *_: None)
            with builder.testing_scope([]):
                try:
                    legalize(builder, binding.value)
                except Exception as error:
                    node = graph.producers[binding.var]
                    problems.append((str(node), f"TVM cannot lower it: {summary(error)}"))
    return problems
