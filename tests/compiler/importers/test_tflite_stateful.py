"""Operators that remember, against the reference runtimes."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.samples import seeded_inputs
from tests.support.operator_cases import I8, I16, ints
from tests.support.tflite_models import RELU, TfliteModel, reference


@pytest.mark.parametrize(
    ("time_major", "power", "clip"), [(False, -12, 10.0), (True, -11, 0.0), (False, -14, 0.5)]
)
def test_lstm(int8, time_major, power, clip):
    model, shape = int8.model, (5, 2) if time_major else (2, 5)
    source, hidden = int8.input((*shape, 3)), (I8, 1 / 130, 4)
    forward, recurrent = ([int8.weights(6, n, per_channel=False) for _ in "ifco"] for n in (3, 6))
    biases = [int8.bias(source, weights, np.int32) for weights in forward]
    states = model.variable((2, 6), *hidden), model.variable((2, 6), I16, 2.0**power)
    operands = [source, *forward, *recurrent, -1, -1, -1, *biases, -1, -1, *states, -1, -1, -1, -1]
    fields = {"fusedActivationFunction": 4, "cellClip": clip, "timeMajor": time_major}
    options = "UnidirectionalSequenceLSTMOptions"
    int8.check("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, (*shape, 6), options, out=hidden, **fields)


@pytest.mark.parametrize("memory", [I8, I16])
def test_svdf(int8, memory):
    model, source = int8.model, int8.input((2, 7))
    state_scale, limit = (0.05, 127) if memory == I8 else (0.0003, 9000)
    over_time = model.constant(
        int8.random.integers(-limit, limit, (6, 4)).astype(memory), 0.5 / limit
    )
    bias = model.constant(ints(900, -900, 0), state_scale * 0.5 / limit)
    operands = [
        source,
        int8.weights(6, 7, per_channel=False),
        over_time,
        bias,
        model.variable((2, 24), memory, state_scale),
    ]
    int8.check("SVDF", operands, (2, 3), "SVDFOptions", rank=2, fusedActivationFunction=RELU)


def test_float_svdf_and_what_must_survive_between_runs(tmp_path):
    model, random = TfliteModel(), np.random.default_rng(0)
    constants = [model.constant(random.normal(size=s).astype("f4")) for s in [(6, 7), (6, 4), 3]]
    operands = [model.input((2, 7), "float32"), *constants, model.variable((2, 24), "float32")]
    model.operator("SVDF", operands, model.tensor((2, 3), "float32"), "SVDFOptions", rank=2)
    f = tk.load(model.save(tmp_path / "m.tflite"))
    (x,) = seeded_inputs(f.inputs, 6)
    (expected,), state_bytes = (
        reference(tmp_path / "m.tflite", [x]),
        f.bundle.manifest["state_bytes"],
    )
    assert state_bytes == 2 * 24 * 4
    for _ in range(2):
        for sample, wanted in zip(x, expected, strict=True):
            f._arena[state_bytes:] = 0xFF
            np.testing.assert_allclose(f(sample), wanted, atol=1e-4)
        f.reset()
