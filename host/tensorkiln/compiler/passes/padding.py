"""A convolution does its own padding, so a separate one before it need not be computed."""

from dataclasses import replace
from typing import Any

from tvm import relax

from tensorkiln.compiler.importers.graph import Expr, Graph
from tensorkiln.compiler.importers.layers import Axis, Pad, Weighted
from tensorkiln.compiler.passes.fusion import remove_dead_code


def fold_padding(graph: Graph) -> None:
    values = {binding.var: binding.value for binding in graph.bindings()}

    def folded(binding: Any) -> Expr:
        conv = graph.layer_of(binding.value)
        if not isinstance(conv, Weighted) or conv.is_planar:
            return binding.value
        source, window = binding.value.args[1].fields[0], conv.window
        pad = graph.layer_of(padding := values.get(source, source))
        if not isinstance(pad, Pad) or pad.fill != conv.padding or len(pad.shape) != 4:
            return binding.value
        batch, rows, columns, channels = pad.widths
        padded = tuple(size + sum(each) for size, each in zip(pad.shape, pad.widths, strict=True))
        expected = window.batch, window.rows.size, window.columns.size, window.channels
        if any(batch + channels) or padded != expected:
            return binding.value
        window = replace(
            window, rows=_unpadded(window.rows, rows), columns=_unpadded(window.columns, columns)
        )
        graph.layers[binding.value.args[0].global_symbol] = replace(conv, window=window)
        return relax.call_dps_packed(binding.value.args[0], padding.args[1], binding.var.ty)

    if any(isinstance(layer, Pad) for layer in graph.layers.values()):
        graph.rewrite(folded)
        remove_dead_code(graph)


def _unpadded(axis: Axis, widths: tuple[int, int]) -> Axis:
    return replace(axis, size=axis.size - sum(widths), padding=axis.padding + widths[0])
