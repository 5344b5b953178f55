"""Float convolutions and products with constant weights become layers, with bias and activation."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.compiler.importers.graph import Expr, Graph, operator_name, static_shape, value_of
from tensorkiln.compiler.importers.layers import Axis, FloatConv, Window
from tensorkiln.compiler.passes.fusion import remove_dead_code
from tensorkiln.tensors import Array, Shape


def lift_float_layers(graph: Graph) -> None:
    readers, calls = graph.readers(), {}
    for binding in graph.bindings():
        if found := _recognized(binding):
            (layer, axis), members = found, [binding]
            while len(following := readers[members[-1].var]) == 1:
                if not (longer := _extended(layer, axis, members[-1].var, following[0])):
                    break
                layer, members = longer, [*members, following[0]]
            call = graph.call_layer(layer, binding.value.args[:1], binding.var.ty)
            nodes = [graph.producers[m.var] for m in members if m.var in graph.producers]
            if nodes:
                graph.origins[call.args[0].global_symbol] = list(dict.fromkeys(nodes))
            calls[members[-1].var] = call
    if calls:
        graph.rewrite(lambda binding: calls.get(binding.var, binding.value))
        remove_dead_code(graph)


def _recognized(binding: Any) -> tuple[FloatConv, int] | None:
    """The layer, and the axis of its output along which the filters lie."""
    name, call = operator_name(binding.value), binding.value
    if name not in ("relax.matmul", "relax.nn.conv1d", "relax.nn.conv2d"):
        return None
    weights, types = value_of(call.args[1]), (call.args[0].ty, binding.var.ty)
    if weights is None or any(str(t.dtype) != "float32" or t.shape is None for t in types):
        return None
    source, result = map(static_shape, types)
    if not math.prod(source) * math.prod(result):
        return None
    if name != "relax.matmul":
        return _convolution(call.attrs, weights, source, result)
    if weights.ndim != 2:
        return None
    depth, filters = weights.shape
    window = Window.dense(math.prod(source) // depth, depth)
    return FloatConv(window, weights.T[:, None, None], np.zeros(filters, np.float32)), -1


def _convolution(
    attrs: Any, weights: Array, source: Shape, result: Shape
) -> tuple[FloatConv, int] | None:
    layout, stored = str(attrs.data_layout), str(attrs.kernel_layout)
    if layout != str(attrs.out_layout) or layout not in ("NHWC", "NWC", "NCHW", "NCW"):
        return None
    is_planar, spatial = layout[1] == "C", layout.replace("N", "").replace("C", "")
    channels = source[layout.index("C")]
    weights = weights.transpose([stored.index(letter) for letter in f"O{spatial}I"])
    if (
        int(attrs.groups) * weights.shape[-1] != channels
        or len(weights) != result[layout.index("C")]
    ):
        return None
    if is_planar and (source[0] > 1 or int(attrs.groups) == channels > 1):
        return None
    sizes, outputs = ([shape[layout.index(c)] for c in spatial] for shape in (source, result))
    steps = ([int(value) for value in values] for values in (attrs.strides, attrs.dilation))
    before = [int(value) for value in attrs.padding][: len(spatial)]
    axes = [
        Axis(*each)
        for each in zip(sizes, outputs, weights.shape[1:-1], *steps, before, strict=True)
    ]
    if any(axis.padding < 0 for axis in axes):
        return None
    rows, columns = [Axis(1, 1), *axes][-2:]
    weights = weights.reshape(len(weights), rows.taps, columns.taps, -1)
    window, bias = Window(source[0], rows, columns, channels), np.zeros(len(weights), np.float32)
    return FloatConv(window, weights, bias, planar=is_planar), layout.index("C")


def _extended(layer: FloatConv, axis: int, result: Expr, reader: Any) -> FloatConv | None:
    """The layer that also does what its one reader does."""
    name, call = operator_name(reader.value), reader.value
    if not name or layer.limits != (-math.inf, math.inf):
        return None
    if name == "relax.nn.relu":
        return replace(layer, limits=(0, math.inf))
    if name == "relax.clip":
        low, high = (float(getattr(end, "value", end)) for end in call.args[1:])
        return replace(layer, limits=(low, high)) if low <= high else None
    if name == "relax.add" and not layer.bias.any():
        addend = value_of(call.args[call.args[0].same_as(result)])
        shape = [1] * result.ty.ndim
        shape[axis] = layer.filters
        if addend is not None and np.broadcast_shapes(addend.shape, shape) == tuple(shape):
            return replace(layer, bias=np.broadcast_to(addend, shape).ravel())
    return None
