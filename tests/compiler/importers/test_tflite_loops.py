"""A WHILE that collects a sequence, as the converter writes it for Keras's recurrent layers."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tensorkiln as tk
from tests.support.operator_cases import ints
from tests.support.tflite_models import TfliteModel

ROWS, WIDTH = 5, 3


def doubling(path, first, end):
    """Each turn from `first` to `end` doubles a row, and writes it into a sequence of sevens."""
    m = TfliteModel()

    def carried(make):
        return [make((), "int32"), make((1, WIDTH), "float32"), make((ROWS, WIDTH), "float32")]

    def subgraph():
        m.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        m.model.subgraphs.append(m.graph)
        return carried(m.input)

    def joined(pieces, result):
        return m.operator("CONCATENATION", pieces, result, "ConcatenationOptions")

    def pair(number, other):
        listed = m.operator("RESHAPE", [number, m.constant(ints([1]))], m.tensor((1,), "int32"))
        return joined([listed, m.constant(ints([other]))], m.tensor((2,), "int32"))

    main, ends = m.graph, carried(m.tensor)
    sevens = m.constant(np.full((ROWS, WIDTH), 7, np.float32))
    start = [m.constant(ints(first)), m.input((1, WIDTH), "float32"), sevens]
    m.operator("WHILE", start, ends, "WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2)
    turn, *_ = subgraph()
    m.graph.outputs = [m.operator("LESS", [turn, m.constant(ints(end))], m.tensor((), "bool"))]
    turn, row, rows = subgraph()
    following = m.operator("ADD", [turn, m.constant(ints(1))], m.tensor((), "int32"))
    row = m.operator("ADD", [row, row], m.tensor((1, WIDTH), "float32"))
    before, after = (
        m.operator("SLICE", [rows, *bounds], m.tensor((1, WIDTH), "float32"))
        for bounds in (
            [m.constant(ints(0, 0)), pair(turn, -1)],
            [pair(following, 0), m.constant(ints(-1, -1))],
        )
    )
    rows = joined([before, row, after], m.tensor((ROWS, WIDTH), "float32"))
    m.graph.outputs, m.graph = [following, row, rows], main
    return m.save(path, ends[2])


@pytest.mark.parametrize(
    ("first", "end", "is_copied"), [(0, ROWS, False), (1, ROWS, True), (0, ROWS - 1, True)]
)
def test_a_sequence_is_copied_only_if_some_rows_are_left(tmp_path, first, end, is_copied):
    f, x = tk.load(doubling(tmp_path / "m.tflite", first, end)), np.float32([[1, -2, 3]])
    expected = np.full((ROWS, WIDTH), 7.0)
    expected[first:end] = np.outer(2 ** np.arange(1, end - first + 1), x)
    np.testing.assert_array_equal(f(x), expected)
    assert any("SET_ROW" in layer["name"] for layer in f.bundle.manifest["layers"]) == is_copied
