"""With `--quantized-io`, a model takes and gives the codes that its float ends stand for."""

from dataclasses import replace

from tensorkiln.compiler.ir.graph import Graph, Model, Node, Tensor
from tensorkiln.compiler.ir.operators import Convert, Move, Reshape, Slice, Take, Transpose
from tensorkiln.tensors import TensorSpec

_PICKS: tuple[type[Move], ...] = (Reshape, Slice, Take, Transpose)


def with_quantized_ends(model: Model) -> Model:
    """An input counts if every reader quantizes it alike, and an output if it is dequantized.
    Operators that only pick elements may stand between."""
    graph, ends = model.graph, len(model.outputs)
    readers, producers = graph.readers(), graph.producers()
    coded: dict[Tensor, Tensor] = {}

    def wanted(tensor: Tensor) -> Tensor | None:
        requests = [wanted_by(reader) for reader in readers[tensor]]
        first = requests[0] if requests else None
        return first if first and all(w and w.is_quantized_like(first) for w in requests) else None

    def wanted_by(node: Node | None) -> Tensor | None:
        if node and isinstance(node.operation, _PICKS):
            return wanted(node.result)
        return node.result if node and isinstance(node.operation, Convert) else None

    def codes_of(tensor: Tensor) -> Tensor | None:
        """The quantized tensor behind a float one. Adds the nodes that it needs."""
        node = producers.get(tensor)
        if not node or tensor in coded:
            return coded.get(tensor)
        if isinstance(node.operation, Convert) and node.source.quantization:
            return node.source
        if isinstance(node.operation, _PICKS) and (source := codes_of(node.source)):
            coded[tensor] = source.like(tensor.shape)
            nodes.append(replace(node, inputs=(source,), outputs=(coded[tensor],)))
        return coded.get(tensor)

    for tensor in graph.inputs[: len(model.inputs)]:
        if tensor.is_float and (like := wanted(tensor)):
            coded[tensor] = like.like(tensor.shape)
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.inputs and node.source in coded and isinstance(node.operation, Convert):
            reshape = Reshape(node.result.shape)
            nodes.append(replace(node, operation=reshape, inputs=(coded[node.source],)))
        elif not (node.inputs and node.source in coded and codes_of(node.result)):
            nodes.append(node)
    inputs = [coded.get(each, each) for each in graph.inputs]
    outputs = [(t.is_float and codes_of(t)) or t for t in graph.outputs[:ends]]
    return replace(
        model,
        graph=Graph(nodes, inputs, [*outputs, *graph.outputs[ends:]]).pruned(),
        inputs=list(map(_described, model.inputs, inputs)),
        outputs=list(map(_described, model.outputs, outputs)),
    )


def _described(spec: TensorSpec, tensor: Tensor) -> TensorSpec:
    if spec.dtype == tensor.dtype:
        return spec
    return replace(spec, dtype=tensor.dtype, scale=tensor.scale, zero_point=tensor.zero_point)
