"""The corners that random shapes and values rarely reach."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import integer_layers as layers
from tests.support.harness import FAMILIES, assert_bit_exact
from tests.support.tflite_models import RELU, VALID, TfliteModel

EVERY_CODE = [np.arange(-128, 128, dtype=np.int8).reshape(1, 256, 1)]


def scaling(path, factors, weight=1, bias=0, **output):
    """A dense layer whose filters multiply one input by the given factors."""
    model, count = TfliteModel(), len(factors)
    operands = [
        model.input((256, 1), np.int8, 1.0),
        model.constant(np.full((count, 1), weight, np.int8), factors),
        model.constant(np.full(count, bias, np.int32), factors),
    ]
    result = model.tensor((256, count), np.int8, 1.0, **output)
    model.operator("FULLY_CONNECTED", operands, result, "FullyConnectedOptions")
    return model.save(path)


@pytest.mark.parametrize("factors", [[0.5], [0.25], [0.125, 0.375], [1.0, 0.75, 2.5, 0.25, 64.0]])
def test_ties_and_factors_above_one(tmp_path, factors):
    assert_bit_exact(scaling(tmp_path / "m.tflite", factors, zero_point=3), EVERY_CODE, FAMILIES)


@pytest.mark.parametrize("bias", [2**30, -(2**30), 2**31 - 20000, -(2**31) + 20000])
def test_a_huge_bias_with_a_step_in_reach(tmp_path, bias):
    factors = [50.5 / abs(bias), 2.0**-40, 20.5 / abs(bias)]
    (expected,) = assert_bit_exact(
        scaling(tmp_path / "m.tflite", factors, 127, bias), EVERY_CODE, FAMILIES
    )
    assert len(np.unique(expected[..., 0])) == 2


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 3, 300, 16), {"filters": 16, "depthwise": True}),  # rows beyond a load's reach
        ((1, 14, 14, 4), {"filters": 4, "depthwise": True, "taps": (12, 12)}),
        ((1, 2, 2, 4), {"filters": 2101, "taps": (1, 1)}),  # pixels beyond a store's reach
        ((1, 4, 4, 200), {"filters": 6}),  # sums beyond 24 bits
        ((1, 40, 1, 3), {"filters": 4, "taps": (9, 1), "padding": VALID}),
        ((1, 1, 1, 8), {"filters": 8, "depthwise": True, "activation": RELU}),
    ],
)
def test_shapes_at_the_limits_of_the_assembly(tmp_path, shape, settings):
    model = TfliteModel()
    layers.conv(model, np.random.default_rng(0), model.input(shape, np.int8, 0.1, 5), **settings)
    (expected,) = assert_bit_exact(model.save(tmp_path / "m.tflite"), cpus=FAMILIES)
    assert len(np.unique(expected)) > 8


def test_average_of_a_large_window(tmp_path):
    model = TfliteModel()
    source = model.input((1, 25, 5, 64), np.int8, 0.1, -128)
    layers.pool(model, source, "AVERAGE_POOL_2D", (25, 5), (25, 5), VALID)
    assert_bit_exact(model.save(tmp_path / "m.tflite"))


@pytest.mark.parametrize(("shape", "count"), [((2, 8), 8), ((300,), 300)])
def test_adding_a_constant_and_a_tensor_to_itself(tmp_path, shape, count):
    model = TfliteModel()
    source = model.input(shape, np.int8, 0.1, 7)
    offset = model.constant((np.arange(count) * 37).astype(np.int8), 0.03, zero_point=-9)
    total = layers.add(model, offset, layers.add(model, source, source, 0.2), 0.25)
    path = model.save(tmp_path / "m.tflite", layers.add(model, total, offset, 0.3))
    assert_bit_exact(path, cpus=("generic", "cortex-m4", "cortex-m55"))


def test_softmax_over_more_classes_than_the_reference_takes(tmp_path):
    model = TfliteModel()
    layers.softmax(model, model.input((1, 5000), np.int8, 0.1))
    f, logits = tk.load(model.save(tmp_path / "m.tflite")), np.zeros((1, 5000), np.int8)
    assert np.all(f(logits) == -128)
    logits[0, 7] = 127
    assert f(logits, dequantize=True)[0, 7] == pytest.approx(
        1 / (1 + 4999 * np.exp(-12.7)), abs=0.01
    )
