"""Chains of int8 elementwise operators, on every code, against TensorFlow Lite Micro."""

import numpy as np
from hypothesis import given

import tensorkiln as tk
from tests.support.choices import pick, seeds
from tests.support.harness import assert_bit_exact
from tests.support.tflite_models import TfliteModel

SHAPE = (1, 16, 16, 1)


@given(random=seeds)
def test_a_gated_activation_is_one_table(tmp_path_factory, random):
    def tensor():
        return m.tensor(SHAPE, "int8", 2 ** random.uniform(-6, -2), int(random.integers(-128, 128)))

    m = TfliteModel()
    x = m.input(SHAPE, "int8", 2 ** random.uniform(-6, -3), int(random.integers(-128, 128)))
    gate = m.operator("LOGISTIC", [x], m.tensor(SHAPE, "int8", 1 / 256, -128))
    y = m.operator("MUL", [x, gate], tensor(), "MulOptions")
    if pick(random, True, False):
        y = m.operator("LEAKY_RELU", [y], tensor(), "LeakyReluOptions", alpha=0.2)
    m.operator("MUL", [y, m.constant(np.int8([-77]), 0.02)], tensor(), "MulOptions")
    path = m.save(tmp_path_factory.mktemp("tables") / "m.tflite")
    assert_bit_exact(path, [np.arange(-128, 128, dtype=np.int8).reshape(1, *SHAPE)], ("generic",))
    (layer,) = tk.compile(path, name="m").manifest["layers"]
    assert "LOGISTIC" in layer["name"]
