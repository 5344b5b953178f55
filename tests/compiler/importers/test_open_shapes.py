"""Models exported without a batch size, as Keras does by default, against LiteRT."""

from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.model_file import ModelFile
from tensorkiln.verify.runtimes import litert, reference_for
from tests.support.harness import assert_close, noise
from tests.support.tflite_models import VALID, TfliteModel


class OpenModel(TfliteModel):
    def open(self, *signature, dtype="float32"):
        index = self.tensor([abs(size) for size in signature], dtype)
        self.graph.tensors[index].shapeSignature = list(signature)
        return index

    def open_input(self, *signature):
        self.graph.inputs.append(self.open(*signature))
        return self.graph.inputs[-1]

    def ints(self, values):
        return self.constant(np.array(values, np.int32))

    def sizes(self, kind, inputs, shape, *options, **fields):
        return self.operator(kind, inputs, self.tensor(shape, "int32"), *options, **fields)


def test_a_dense_layer_over_a_sequence_with_a_filled_state(tmp_path):
    m = OpenModel()
    x = m.open_input(-1, 5, 3)
    shape = m.sizes("SHAPE", [x], [3], "ShapeOptions", outType=2)
    leading = m.sizes("GATHER", [shape, m.ints([0, 1])], [2], "GatherOptions")
    rows = m.sizes("REDUCE_PROD", [leading, m.ints([0])], [], "ReducerOptions")
    flat_shape = m.sizes("PACK", [rows, m.ints(3)], [2], "PackOptions", valuesCount=2)
    flat = m.operator("RESHAPE", [x, flat_shape], m.open(-1, -1))
    dense = m.operator(
        "FULLY_CONNECTED",
        [flat, m.constant(noise(4, 3)), -1],
        m.open(-1, 4),
        "FullyConnectedOptions",
    )
    full_shape = m.sizes("CONCATENATION", [leading, m.ints([4])], [3], "ConcatenationOptions")
    full = m.operator("RESHAPE", [dense, full_shape], m.open(-1, -1, 4))
    filled = m.operator("FILL", [full_shape, m.constant(np.array(2, "f4"))], m.open(-1, -1, 4))
    m.operator("ADD", [full, filled], m.open(-1, -1, 4), "AddOptions")
    assert assert_close(m.save(tmp_path / "m.tflite")).outputs[0].shape == (1, 5, 4)


def test_a_dilated_convolution(tmp_path):
    m = OpenModel()
    x, block, none = m.open_input(-1, 12, 3), m.ints([3]), m.ints([[0, 0]])
    folded = m.operator("SPACE_TO_BATCH_ND", [x, block, none], m.open(-1, 4, 3))
    image = m.operator("EXPAND_DIMS", [folded, m.ints(-3)], m.open(-1, 1, 4, 3))
    operands = [image, m.constant(noise(5, 1, 2, 3)), m.constant(noise(5))]
    fields = {"padding": VALID, "strideH": 1, "strideW": 1}
    result = m.operator("CONV_2D", operands, m.open(-1, 1, 3, 5), "Conv2DOptions", **fields)
    flat = m.operator("RESHAPE", [result, m.ints([-1, 3, 5])], m.open(-1, 3, 5))
    m.operator("BATCH_TO_SPACE_ND", [flat, block, none], m.open(-1, 9, 5))
    assert assert_close(m.save(tmp_path / "m.tflite")).outputs[0].shape == (1, 9, 5)


def test_a_loop_that_returns_its_whole_sequence():
    """Untrained Keras 3 layers, as converted: LSTM(5, return_sequences=True), LSTM(4), Dense(3)."""
    assert_close(Path(__file__).with_name("stacked_lstm.tflite"))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("EXP", {}),
        ("LOG", {}),
        ("GELU", {}),
        ("GELU", {"options": "GeluOptions", "approximate": True}),
    ],
)
def test_int8_functions_that_only_litert_has(tmp_path, kind, fields):
    m, x = TfliteModel(), np.arange(-128, 128).astype(np.int8)
    source = m.input([256], np.int8, 0.023, -128 if kind == "LOG" else 9)
    m.operator(kind, [source], m.tensor([256], np.int8, 0.031, -20), **fields)
    model = ModelFile.read(m.save(tmp_path / "m.tflite"))
    assert reference_for(model) == "LiteRT"
    np.testing.assert_array_equal(tk.load(model.path)(x), litert(model)([x])[0])
