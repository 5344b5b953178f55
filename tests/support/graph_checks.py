"""What must hold of a graph between any two passes."""

import numpy as np

from tensorkiln.compiler.ir import layers, operators


def check_graph(graph):
    defined = set(graph.inputs)
    assert len(defined) == len(graph.inputs), "an input is listed twice"
    for node in graph.nodes:
        name = f"{type(node.operation).__name__} of {', '.join(map(str, node.origins))}"
        assert isinstance(node.operation, operators.Operator | layers.Layer), name
        for tensor in node.inputs:
            assert _is_available(tensor, defined), f"{name} reads what no earlier node computes"
        for tensor in node.outputs:
            assert not _is_available(tensor, defined), f"{name} writes what already has a value"
            defined.add(tensor)
        if isinstance(node.operation, layers.Layer):
            _check_layer(node, name)
    assert all(_is_available(t, defined) for t in graph.outputs), "no node computes an output"


def checked(run):
    """The pass, which must also keep the types and sizes of the graph's inputs and outputs."""

    def run_and_check(graph):
        check_graph(graph)
        result = run(graph)
        try:
            check_graph(result)
            assert _sizes(result.inputs) == _sizes(graph.inputs), "the inputs have changed"
            assert _sizes(result.outputs) == _sizes(graph.outputs), "the outputs have changed"
        except AssertionError as error:
            error.add_note(f"after the pass {getattr(run, 'func', run).__name__}")
            raise
        return result

    return run_and_check


def _is_available(tensor, defined):
    if tensor.data is not None:
        assert np.shape(tensor.data) == tensor.shape, "a constant's data has another shape"
    return tensor in defined or tensor.data is not None


def _check_layer(node, name):
    layer = node.operation
    if isinstance(layer, layers.Loop):
        check_graph(layer.body)
    if isinstance(layer, layers.View):  # it has no kernel, so only the node's own tensors count
        assert node.source.nbytes == node.result.nbytes, f"{name} changes the size"
        return
    assert _sizes(node.inputs) == _sizes(layer.operands), f"{name} has the wrong inputs"
    assert _sizes(node.outputs) == _sizes(layer.results), f"{name} has the wrong outputs"


def _sizes(tensors):
    return [(tensor.dtype, tensor.count) for tensor in tensors]
