"""`--constant` fixes an input at compile time."""

import sys

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import InputError, UnsupportedError
from tests.support import kiln
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import TfliteModel

BRANCHES = """(float[1,2] x, int64 sr) => (float[1,2] y) {
    is_wide = Equal(sr, wide)
    y = If(is_wide) <then_branch = a () => (float[1,2] n) { n = Neg(x) },
                     else_branch = b () => (float[1,2] s) { s = Add(x, x) }> }"""


def test_a_branch_on_an_input(tmp_path):
    path, x = onnx_model(tmp_path / "m.onnx", BRANCHES, wide=np.array(16000)), np.float32([[1, 3]])
    with pytest.raises(UnsupportedError, match="--constant NAME=VALUE"):
        tk.compile(path)
    assert tk.load(path, constants={"sr": 16000})(x).tolist() == [[-1, -3]]
    assert tk.load(path, constants={"sr": 8000})(x).tolist() == [[2, 6]]
    assert kiln("verify", path, "--board", "host", "--constant", "sr=8000").returncode == 0
    for constants, message in [
        ({"rate": 1}, "no input 'rate' to fix, only x, sr"),
        ({"sr": 0.5}, "cannot hold the value 0.5"),
        ({"sr": [1, 2]}, "cannot be fixed to values of the shape"),
    ]:
        with pytest.raises(InputError, match=message):
            tk.compile(path, constants=constants)


def test_a_quantized_tflite_input_takes_real_values(tmp_path):
    m = TfliteModel()
    a, b = m.input((1, 2), "int8", 0.5, 3, name="offset"), m.input((1, 2), "int8", 1.0)
    m.operator("ADD", [a, b], m.tensor((1, 2), "int8", 1.0), "AddOptions")
    model = tk.load(m.save(tmp_path / "m.tflite"), constants={"offset": [10, -4]})
    assert model(np.int8([[1, 1]])).tolist() == [[11, -3]]


def test_a_tflite_model_needs_no_extra_and_no_second_binding(tmp_path, monkeypatch):
    absent = ("onnxruntime", "tflite_micro", "tflite", "tflite.BuiltinOperator")
    for name in absent:
        monkeypatch.setitem(sys.modules, name, None)
    m = TfliteModel()
    inputs = m.input((1, 2), "float32", name="floor"), m.input((1, 2), "float32")
    m.operator("MAXIMUM", list(inputs), m.tensor((1, 2), "float32"))  # TVM converts it
    model = tk.load(m.save(tmp_path / "m.tflite"), constants={"floor": [10, -4]})
    assert model(np.float32([[1, 1]])).tolist() == [[10, 1]]
    assert [sys.modules[name] for name in absent] == [None] * len(absent)
