"""A convolution does its own padding, so a separate one before it need not be computed."""

from dataclasses import replace

from tensorkiln.compiler.ir.graph import Graph, Node
from tensorkiln.compiler.ir.layers import Pad, View
from tensorkiln.compiler.ir.window_layers import Weighted
from tensorkiln.compiler.ir.windows import Axis


def fold_padding(graph: Graph) -> Graph:
    producers = graph.producers()

    def folded(node: Node) -> Node:
        if not isinstance(conv := node.operation, Weighted):
            return node
        before, window = producers.get(node.source), conv.window
        while before and isinstance(before.operation, View):
            before = producers.get(before.source)
        fill = int(conv.padding)
        if not (before and isinstance(pad := before.operation, Pad) and pad.fill == fill):
            return node
        # Axes of one element come and go, as a signal is made an image.
        sizes = window.batch, window.rows.size, window.columns.size, window.channels
        padded = [each for each in zip(before.result.shape, pad.widths, strict=True) if each[0] > 1]
        if [size for size, _ in padded] != [size for size in sizes if size > 1]:
            return node
        batch, rows, columns, channels = (padded.pop(0)[1] if n > 1 else (0, 0) for n in sizes)
        if any(batch + channels):
            return node
        window = replace(
            window, rows=_unpadded(window.rows, rows), columns=_unpadded(window.columns, columns)
        )
        return replace(node, operation=replace(conv, window=window), inputs=before.inputs)

    return replace(graph, nodes=list(map(folded, graph.nodes))).pruned()


def _unpadded(axis: Axis, widths: tuple[int, int]) -> Axis:
    return replace(axis, size=axis.size - sum(widths), padding=axis.padding + widths[0])
