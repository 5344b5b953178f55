"""Removes channels that cannot change a result: those that no filter weighs, and constant ones.

A channel is made by one filter of a convolution, may pass through layers that keep channels apart,
and ends in convolutions that mix them. A constant one goes into the biases of those.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tvm import relax

from tensorkiln.compiler.importers.fixed_point import rescale
from tensorkiln.compiler.importers.graph import Expr, Graph, callee, static_shape
from tensorkiln.compiler.importers.layers import Conv, Layer, Pool, View
from tensorkiln.tensors import Array


@dataclass
class _Flow:
    """Where the channels of one convolution go."""

    channels: int
    carriers: list[Any] = field(default_factory=list)  # bindings, from the convolution's on
    # The mixing layers, each with the codes that reach it, or NaN for those that vary.
    ends: list[tuple[str, Array]] = field(default_factory=list)


def remove_dead_channels(graph: Graph) -> None:
    readers, sizes = graph.readers(), dict[Expr, int]()
    sources = [binding for binding in graph.bindings() if _mixes(graph.layer_of(binding.value))]
    # Each removal can expose others, both upstream and downstream.
    while [binding for binding in sources if _prune(graph, readers, binding, sizes)]:
        sources.reverse()
    if sizes:
        _resize(graph, sizes)


def _mixes(layer: Layer | None) -> bool:
    return isinstance(layer, Conv) and layer.is_int8 and layer.groups == 1


def _prune(
    graph: Graph, readers: dict[Expr, list[Any]], source: Any, sizes: dict[Expr, int]
) -> bool:
    layer = graph.layer_of(source.value)
    assert isinstance(layer, Conv)
    flow = _Flow(layer.filters)
    codes = _constant_outputs(layer, np.full(layer.filters, np.nan))
    if not _follow(graph, readers, source, codes, flow) or not flow.ends:
        return False
    kept = np.zeros(flow.channels, bool)
    for symbol, codes in flow.ends:
        kept |= _needed(graph.layers[symbol], codes)
    # Whole words of channels are faster to move than the few that they add are to compute.
    count = max(int(kept.sum()), 1)
    count += -count % 4 if flow.channels % 4 == 0 else 0
    kept[np.argsort(~kept, kind="stable")[:count]] = True
    if kept.all():
        return False
    for symbol, codes in flow.ends:
        graph.layers[symbol] = _without_inputs(graph.layers[symbol], kept, codes)
    for binding in flow.carriers:
        symbol = str(callee(binding.value))
        graph.layers[symbol] = _without_outputs(graph.layers[symbol], kept, binding is source)
        size = sizes.get(binding.var, int(np.prod(static_shape(binding.var.ty))))
        sizes[binding.var] = size // flow.channels * count
    return True


def _follow(
    graph: Graph, readers: dict[Expr, list[Any]], carrier: Any, codes: Array, flow: _Flow
) -> bool:
    """Whether every reader of the channels is one that can do without some."""
    flow.carriers.append(carrier)
    for reader in readers[carrier.var]:
        layer = graph.layer_of(reader.value)
        if isinstance(layer, Conv) and _mixes(layer) and layer.window.channels % flow.channels == 0:
            flow.ends.append((str(callee(reader.value)), codes))
            continue
        if isinstance(layer, View):
            passed = codes
        elif not isinstance(layer, Conv | Pool) or layer.window.channels != flow.channels:
            return False
        elif isinstance(layer, Pool):
            passed = codes.clip(layer.output.low, layer.output.high)
        elif layer.is_int8 and layer.groups == layer.filters == flow.channels:
            passed = _constant_outputs(layer, codes)
        else:
            return False
        if not _follow(graph, readers, reader, passed, flow):
            return False
    return True


def _is_uniform(layer: Conv, codes: Array) -> Array:
    """For each input channel, whether all of every window holds one code, padding included."""
    return codes == layer.input_zero_point if layer.window.is_padded else ~np.isnan(codes)


def _constant_outputs(layer: Conv, codes: Array) -> Array:
    """`codes` has, for each filter, the one code that it reads, or NaN."""
    uniform, output = _is_uniform(layer, codes), layer.output
    known = (uniform | ~layer.matrix.any(axis=1)) & ~layer.may_overflow()
    steps = np.where(uniform, codes - layer.input_zero_point, 0).astype(np.int64)
    sums = np.where(known, layer.bias + steps * layer.matrix.sum(axis=1), 0)
    results = rescale(sums, layer.multipliers, layer.shifts) + output.zero_point
    return np.where(known, results.clip(output.low, output.high), np.nan)


def _needed(layer: Any, codes: Array) -> Array:
    is_weighed = layer.weights.reshape(-1, len(codes)).any(axis=0)
    return np.asarray(is_weighed & ~_is_uniform(layer, codes))


def _without_inputs(layer: Any, kept: Array, codes: Array) -> Conv:
    """A dense layer may read a flattened image, in which the channels repeat."""
    weights = layer.weights.reshape(layer.filters, -1, len(kept))
    steps = np.where(kept, 0, np.nan_to_num(codes - layer.input_zero_point)).astype(np.int64)
    remaining = weights[..., kept].reshape(*layer.weights.shape[:3], -1)
    result: Conv = replace(
        layer,
        window=replace(layer.window, channels=remaining.shape[-1]),
        weights=remaining,
        bias=layer.bias + (weights * steps).sum(axis=(1, 2)),
    )
    return result


def _without_outputs(layer: Layer, kept: Array, is_source: bool) -> Layer:
    if isinstance(layer, Conv | Pool) and not is_source:
        layer = replace(layer, window=replace(layer.window, channels=int(kept.sum())))
    if isinstance(layer, Conv):
        names = ("weights", "bias", "multipliers", "shifts")
        layer = replace(layer, **{name: getattr(layer, name)[kept] for name in names})
    return layer


def _resize(graph: Graph, sizes: dict[Expr, int]) -> None:
    """Only layers touch these tensors, and layers know their own shapes."""
    fresh = {old: relax.Var("pruned", relax.TensorType((n,), "int8")) for old, n in sizes.items()}
    graph.producers |= {
        new: graph.producers[old] for old, new in fresh.items() if old in graph.producers
    }

    def resized(binding: Any) -> Any:
        variable, call = fresh.get(binding.var, binding.var), binding.value
        if graph.layer_of(call):
            inputs = relax.Tuple([fresh.get(value, value) for value in call.args[1].fields])
            if binding.var in fresh or any(value in fresh for value in call.args[1].fields):
                call = relax.call_dps_packed(call.args[0], inputs, variable.ty)
        return relax.VarBinding(variable, call)

    graph.rebind(list(map(resized, graph.bindings())))
