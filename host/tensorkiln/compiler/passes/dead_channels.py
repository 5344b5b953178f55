"""Removes channels that cannot change a result: those that no filter weighs, and constant ones.

A channel is made by one filter of a convolution, may pass through layers that keep channels apart,
and ends in convolutions that mix them. A constant one goes into the biases of those.
"""

from dataclasses import dataclass, field, replace
from typing import TypeGuard

import numpy as np

from tensorkiln.compiler.ir.fixed_point import rescale
from tensorkiln.compiler.ir.graph import Graph, Node, Operation, Tensor
from tensorkiln.compiler.ir.layers import View
from tensorkiln.compiler.ir.window_layers import Conv, Pool
from tensorkiln.tensors import Array


@dataclass
class _Flow:
    """Where the channels of one convolution go."""

    channels: int
    carriers: list[Node] = field(default_factory=list)  # from the convolution on
    # The mixing layers, each with the codes that reach it, or NaN for those that vary.
    ends: list[tuple[Node, Array]] = field(default_factory=list)


def remove_dead_channels(graph: Graph) -> Graph:
    pruner = _Pruner(graph)
    sources = [node for node in graph.nodes if _mixes_channels(node.operation)]
    # Each removal can expose others, both upstream and downstream.
    while [node for node in sources if pruner.prune(node)]:
        sources.reverse()
    return replace(graph, nodes=list(map(pruner.pruned, graph.nodes)))


def _mixes_channels(layer: Operation) -> TypeGuard[Conv]:
    return isinstance(layer, Conv) and layer.is_int8 and layer.groups == 1


class _Pruner:
    def __init__(self, graph: Graph) -> None:
        self._readers, self._layers = graph.readers(), {n: n.operation for n in graph.nodes}
        self._smaller: dict[Tensor, Tensor] = {}

    def pruned(self, node: Node) -> Node:
        """Only layers touch the smaller tensors, and layers know their own shapes."""
        inputs, outputs = (
            tuple(self._smaller.get(each, each) for each in ends)
            for ends in (node.inputs, node.outputs)
        )
        return Node(self._layers[node], inputs, outputs, node.origins)

    def prune(self, source: Node) -> bool:
        layers, flow = self._layers, _Flow(self._conv(source).filters)
        codes = _constant_outputs(self._conv(source), np.full(flow.channels, np.nan))
        if not self._follow(source, codes, flow) or not flow.ends:
            return False
        kept = np.any([_needed(self._conv(end), codes) for end, codes in flow.ends], axis=0)
        # Whole words of channels are faster to move than the few that they add are to compute.
        count = max(int(kept.sum()), 1)
        count += -count % 4 if flow.channels % 4 == 0 else 0
        kept[np.argsort(~kept, kind="stable")[:count]] = True
        if kept.all():
            return False
        for end, codes in flow.ends:
            layers[end] = _without_inputs(self._conv(end), kept, codes)
        for node in flow.carriers:
            layers[node] = _without_outputs(layers[node], kept, node is source)
            old = self._smaller.get(node.result, node.result)
            self._smaller[node.result] = old.like([old.count // flow.channels * count])
        return True

    def _conv(self, node: Node) -> Conv:
        layer = self._layers[node]
        assert isinstance(layer, Conv)
        return layer

    def _follow(self, carrier: Node, codes: Array, flow: _Flow) -> bool:
        """Whether every reader of the channels is one that can do without some."""
        flow.carriers.append(carrier)
        for reader in self._readers[carrier.result]:
            if reader is None:
                return False
            layer = self._layers[reader]
            if _mixes_channels(layer) and layer.window.channels % flow.channels == 0:
                flow.ends.append((reader, codes))
                continue
            if isinstance(layer, View):
                passed = codes
            elif not isinstance(layer, Conv | Pool) or layer.window.channels != flow.channels:
                return False
            elif isinstance(layer, Pool):
                passed = codes.clip(*layer.limits)
            elif layer.is_int8 and layer.groups == layer.filters == flow.channels:
                passed = _constant_outputs(layer, codes)
            else:
                return False
            if not self._follow(reader, passed, flow):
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


def _needed(layer: Conv, codes: Array) -> Array:
    is_weighed = layer.weights.reshape(-1, len(codes)).any(axis=0)
    return np.asarray(is_weighed & ~_is_uniform(layer, codes))


def _without_inputs(layer: Conv, kept: Array, codes: Array) -> Conv:
    """A dense layer may read a flattened image, in which the channels repeat."""
    weights = layer.weights.reshape(layer.filters, -1, len(kept))
    steps = np.where(kept, 0, np.nan_to_num(codes - layer.input_zero_point)).astype(np.int64)
    remaining = weights[..., kept].reshape(*layer.weights.shape[:3], -1)
    return replace(
        layer,
        window=replace(layer.window, channels=remaining.shape[-1]),
        weights=remaining,
        bias=layer.bias + (weights * steps).sum(axis=(1, 2)),
    )


def _without_outputs(layer: Operation, kept: Array, is_source: bool) -> Operation:
    if isinstance(layer, Conv | Pool) and not is_source:
        layer = replace(layer, window=replace(layer.window, channels=int(kept.sum())))
    if isinstance(layer, Conv):
        names = ("weights", "bias", "multipliers", "shifts")
        layer = replace(layer, **{name: getattr(layer, name)[kept] for name in names})
    return layer
