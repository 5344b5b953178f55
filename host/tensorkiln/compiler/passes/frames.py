"""Takes a signal through its spectrogram one frame at a time.

All the frames of a sound, and their spectra, are several times its size. So the operators around a
Fourier transform that treat each frame by itself become a loop, which keeps only their results.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorkiln.compiler.ir import operators
from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Graph, Node, Tensor, does
from tensorkiln.compiler.ir.signal_layers import FrameCopy
from tensorkiln.compiler.ir.signals import Fourier, Frames, Mirror
from tensorkiln.compiler.passes.lowering.signals import is_banded
from tensorkiln.tensors import Shape

_ON_ELEMENTS = (operators.Convert, operators.Pointwise, operators.Reinterpret)
_WORKS_BY_FRAME = (
    *_ON_ELEMENTS,
    operators.Concatenate,
    operators.Dense,
    operators.Padding,
    operators.Reduce,
    operators.Reshape,
    operators.Slice,
    operators.Take,
    operators.Transpose,
    Fourier,
)


class _Place(NamedTuple):
    """The axis along which a tensor has its frames. A reshape may have merged it with others."""

    axis: int
    minor: int = 1  # the steps along the axis from one frame to the next


@dataclass(frozen=True)
class _Region:
    """Nodes that compute from one tensor, and never mix its frames."""

    source: Tensor
    frames: int
    nodes: list[Node]
    places: dict[Tensor, _Place]

    def frame_shape(self, tensor: Tensor) -> Shape:
        shape = list(tensor.shape)
        shape[self.places[tensor].axis] //= self.frames
        return tuple(shape)


def loop_over_frames(graph: Graph) -> Graph:
    spectra = [node.result for node in graph.nodes if isinstance(node.operation, Fourier)]
    for result in spectra:
        if region := next(_regions(graph, result), None):
            graph = _looped(graph, region)
    return graph


def _varying(node: Node) -> list[Tensor]:
    return [each for each in node.inputs if each.data is None]


def _regions(graph: Graph, spectra: Tensor) -> Iterator[_Region]:
    """The regions with the transform and at least one more step, the earliest start first."""
    producers, chain = graph.producers(), [spectra]
    if spectra not in producers or not isinstance(producers[spectra].operation, Fourier):
        return  # it is in another's loop already
    while (node := producers.get(chain[0])) and isinstance(node.operation, _WORKS_BY_FRAME):
        if not _varying(node):
            break
        chain.insert(0, _varying(node)[0])
    for source in chain[:-1]:
        axes = sorted(range(len(source.shape)), key=lambda axis: -source.shape[axis])
        is_cut = False
        if does(framer := producers.get(source), Frames):
            axes, is_cut = [framer.operation.axis], True
        for axis in (each for each in axes if source.shape[each] > 1):
            region = _grown(graph, source, axis)
            steps = sum(not isinstance(each.operation, operators.Reshape) for each in region.nodes)
            if spectra in region.places and steps + is_cut > 1:
                yield region


def _grown(graph: Graph, source: Tensor, axis: int) -> _Region:
    region = _Region(source, source.shape[axis], [], {source: _Place(axis)})
    for node in graph.nodes:
        inputs = _varying(node)
        is_fed = inputs and all(each in region.places for each in inputs)
        is_fit = is_fed and isinstance(node.operation, _WORKS_BY_FRAME) and node.result.count
        if is_fit and (place := _result_place(node, region)):
            region.nodes.append(node)
            region.places[node.result] = place
    return region


def _result_place(node: Node, region: _Region) -> _Place | None:
    """None if the node mixes frames, or is better off with all of them at once."""
    operator, (source, *others), shape = node.operation, _varying(node), node.result.shape
    axis, minor = place = region.places[source]
    if any((region.places[each], len(each.shape)) != (place, len(source.shape)) for each in others):
        return None
    from_end, constants = axis - len(source.shape), [t for t in node.inputs if t.data is not None]
    match operator:
        case operators.Reshape():
            return _reshaped(minor * math.prod(source.shape[axis + 1 :]), region.frames, shape)
        case operators.Transpose():
            return _Place(operator.order.index(axis), minor)
        case operators.OnElements():
            are_shared = all(len(t.shape) < -from_end or t.shape[from_end] == 1 for t in constants)
            return _Place(len(shape) + from_end, minor) if are_shared else None
        case operators.Dense():
            is_apart = from_end < -1 and not others and source is node.source
            # A dense kernel is faster on many rows, which is worth more than a little RAM.
            is_apart &= 2 * node.result.count <= source.count or is_banded(node.inputs[1])
        case operators.Concatenate():
            is_apart = operator.axis != axis and not constants
        case operators.Take():
            is_apart = operator.axis != axis
        case operators.Padding():
            is_apart = not any(operator.widths[axis])
        case operators.Reduce():
            is_apart = axis not in operator.axes
        case operators.Slice():
            is_apart = operator.ranges[axis] == range(source.shape[axis])
        case Fourier():
            is_apart = from_end < (-1 if operator.is_real and not operator.is_inverse else -2)
        case _:
            return None
    return place if is_apart else None


def _reshaped(pitch: int, frames: int, shape: Shape) -> _Place | None:
    """`pitch` elements lie between two frames."""
    for axis, size in enumerate(shape):
        minor, rest = divmod(pitch, math.prod(shape[axis + 1 :]))
        if minor and not rest and size % (minor * frames) == 0:
            return _Place(axis, minor)
    return None


def _looped(graph: Graph, region: _Region) -> Graph:
    builder, readers, members = Builder(), graph.readers(), set(region.nodes)
    results = [node.result for node in region.nodes if not members.issuperset(readers[node.result])]
    framing = _Framing.of(graph, region)

    def body(inner: Builder, turn: Tensor, _: list[Tensor], given: list[Tensor]) -> Any:
        values = {region.source: framing.frame(inner, given[0], turn)}
        for node in region.nodes:
            inner.origins, shape = node.origins, region.frame_shape(node.result)
            inputs = [values.get(each, each) for each in node.inputs]
            values[node.result] = _on_one_frame(inner, node, inputs, shape, region)
        return [], [values[each] for each in results]

    builder.origins = (framing.nodes[-1:] or region.nodes)[0].origins
    _, stacks = builder.loop(region.frames, [], [framing.signal], body)
    builder.origins = region.nodes[-1].origins
    for stack, result in zip(stacks, results, strict=True):
        (axis, minor), shape = region.places[result], region.frame_shape(result)
        parts = (region.frames, *shape[:axis], shape[axis] // minor, minor, *shape[axis + 1 :])
        order = [*range(1, axis + 2), 0, *range(axis + 2, len(parts))]
        whole = builder.transpose(builder.reshape(stack, parts), order)
        builder.add(operators.Reinterpret(), [builder.reshape(whole, result.shape)], result)
    first = graph.nodes.index(region.nodes[0])
    later = [node for node in graph.nodes[first:] if node not in members]
    return replace(graph, nodes=[*graph.nodes[:first], *builder.nodes, *later]).pruned()


def _on_one_frame(
    builder: Builder, node: Node, inputs: list[Tensor], shape: Shape, region: _Region
) -> Tensor:
    match operator := node.operation:
        case operators.Reshape():
            return builder.reinterpret(inputs[0], node.result.like(shape))
        case operators.Transpose():
            return builder.transpose(inputs[0], operator.order)
        case operators.Slice():
            ranges, axis = list(operator.ranges), region.places[node.result].axis
            ranges[axis] = range(shape[axis])
            return builder.slice(inputs[0], ranges)
    return builder.add(operator, inputs, node.result.like(shape))


@dataclass(frozen=True)
class _Framing:
    """How each iteration of the loop gets its frame."""

    signal: Tensor
    frame_copy: FrameCopy
    shape: Shape
    nodes: list[Node]  # from the signal to all the frames

    @classmethod
    def of(cls, graph: Graph, region: _Region) -> "_Framing":
        """What mirrors the signal or converts it, as from PCM, is done to each frame instead."""
        producers, readers, signal = graph.producers(), graph.readers(), region.source
        frames, nodes = Frames(region.places[signal].axis, region.frames, 1, 1), []
        if (node := producers.get(signal)) and isinstance(node.operation, Frames):
            frames, nodes, signal = node.operation, [node], node.source
        length, inner = (math.prod(signal.shape[frames.axis + skip :]) for skip in (0, 1))
        size, step, start = (count * inner for count in (frames.size, frames.step, frames.start))
        frame_copy = FrameCopy(signal.dtype, signal.count // length, length, size, step, start)
        while (node := producers.get(signal)) and len(readers[signal]) == 1:
            may_mirror = not frame_copy.is_mirrored and signal.shape[-1:] == (length,)
            if isinstance(node.operation, Mirror) and may_mirror:
                start, length = frame_copy.start - node.operation.before, node.source.shape[-1]
                frame_copy = replace(frame_copy, length=length, start=start, is_mirrored=True)
            elif not _converts(node):
                break
            nodes, (signal,) = [node, *nodes], _varying(node)
        frame_copy = replace(frame_copy, dtype=signal.dtype)
        return cls(signal, frame_copy, region.frame_shape(region.source), nodes)

    def frame(self, builder: Builder, signal: Tensor, turn: Tensor) -> Tensor:
        value = builder.layer(self.frame_copy, [signal, turn])
        value = builder.reinterpret(value, self.signal.like(self.shape))
        for node in self.nodes:
            if isinstance(node.operation, _ON_ELEMENTS):
                builder.origins = node.origins
                inputs = [value if t.data is None else builder.reshape(t, ()) for t in node.inputs]
                value = builder.add(node.operation, inputs, node.result.like(self.shape))
        return value


def _converts(node: Node) -> bool:
    """Whether it does the same to every sample."""
    if not isinstance(node.operation, (*_ON_ELEMENTS, operators.Reshape)):
        return False
    are_scalars = all(each.data is None or each.count == 1 for each in node.inputs)
    return are_scalars and len(_varying(node)) == 1
