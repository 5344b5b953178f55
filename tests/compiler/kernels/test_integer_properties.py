"""Single operators of awkward shapes and extreme values, against TensorFlow Lite Micro."""

import numpy as np
import pytest
from hypothesis import given

from tests.support import integer_layers as layers
from tests.support.choices import pick, seeds
from tests.support.harness import assert_bit_exact, families
from tests.support.tflite_models import SAME, VALID, TfliteModel


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("operators") / "model.tflite"


def zero_point(random):
    return pick(random, -128, -128, 0, 127, int(random.integers(-128, 128)))


def image(model, random, channels, least=(1, 1)):
    size = [low + int(random.integers(0, 9)) for low in least]
    shape = (pick(random, 1, 1, 2), *size, channels)
    return model.input(shape, np.int8, 2 ** random.uniform(-8, -2), zero_point(random))


def constants(random):
    return {
        "per_channel": pick(random, True, True, False),
        "gain": pick(random, 1, 1, 1, 0.02, 8, 3000),
        "trained": pick(random, False, True),
        "extreme": pick(random, False, True),
        "activation": int(random.integers(4)),
        "zero_point": zero_point(random),
    }


def window(random):
    taps = pick(random, (1, 1), (3, 3), (1, 7), (5, 1), (2, 2), (4, 3), (5, 5))
    dilation = pick(random, (1, 1), (1, 1), (2, 2), (1, 3), (2, 1))
    padding = pick(random, SAME, SAME, VALID)
    span = [(t - 1) * d + 1 if padding == VALID else 1 for t, d in zip(taps, dilation, strict=True)]
    stride = pick(random, (1, 1), (1, 1), (2, 2), (1, 2), (3, 1))
    return span, {"taps": taps, "stride": stride, "dilation": dilation, "padding": padding}


@given(random=seeds)
def test_conv(path, random):
    model, (least, geometry) = TfliteModel(), window(random)
    groups = pick(random, 1, 1, 1, 1, 1, 2, 5)
    source = image(model, random, groups * pick(random, 1, 2, 3, 4, 5, 7, 8, 16, 19), least)
    filters = groups * pick(random, 1, 2, 3, 5, 6, 8, 13, 50)
    layers.conv(model, random, source, filters, groups=groups, **geometry, **constants(random))
    assert_bit_exact(model.save(path), cpus=families(random))


@given(random=seeds)
def test_depthwise(path, random):
    model, (least, geometry) = TfliteModel(), window(random)
    channels = pick(random, 1, 2, 3, 4, 5, 6, 7, 8, 16, 21)
    source, filters = image(model, random, channels, least), channels * pick(random, 1, 1, 2, 3)
    layers.conv(model, random, source, filters, depthwise=True, **geometry, **constants(random))
    assert_bit_exact(model.save(path), cpus=families(random))


@given(random=seeds)
def test_fully_connected(path, random):
    model = TfliteModel()
    shape = *pick(random, (1,), (1,), (2,), (5,), (2, 2)), pick(random, 1, 2, 3, 9, 64, 131, 1500)
    source = model.input(shape, np.int8, 2 ** random.uniform(-8, -2), zero_point(random))
    filters, bias = int(random.integers(1, 20)), pick(random, True, True, False)
    layers.dense(model, random, source, filters, bias=bias, **constants(random))
    assert_bit_exact(model.save(path), cpus=families(random))


@given(random=seeds)
def test_pool(path, random):
    model, taps = TfliteModel(), random.integers(1, 6, 2).tolist()
    padding, stride = pick(random, SAME, VALID), random.integers(1, 4, 2).tolist()
    source = image(
        model, random, pick(random, 1, 3, 8, 7, 16, 37), taps if padding == VALID else (1, 1)
    )
    kind = pick(random, "AVERAGE_POOL_2D", "MAX_POOL_2D")
    layers.pool(model, source, kind, taps, stride, padding, pick(random, 0, 0, 0, 1, 2, 3))
    assert_bit_exact(model.save(path), cpus=("generic", "cortex-m4", "cortex-m55"))


@given(random=seeds)
def test_add(path, random):
    model, full = TfliteModel(), random.integers(1, 7, random.integers(1, 5)).tolist()
    shapes = [[pick(random, size, size, 1) for size in full] for _ in "ab"]
    shapes[1] = shapes[1][pick(random, 0, 0, len(full) - 1) :]
    scales = 2 ** random.uniform(-9, -2, 2) if random.random() < 0.8 else [0.05, 0.05]
    a, b = (
        model.input(s, np.int8, x, zero_point(random)) for s, x in zip(shapes, scales, strict=True)
    )
    scale = max(scales) * 2 ** random.uniform(-2, 2)
    layers.add(model, a, b, scale, zero_point(random), int(random.integers(4)))
    assert_bit_exact(model.save(path))


@given(random=seeds)
def test_every_pair_of_codes_in_a_large_add(path, random):
    model, count = TfliteModel(), 2**16 + int(random.integers(5))
    scales = pick(random, *[2 ** random.uniform(-9, -2, 2)] * 3, [0.05, 0.05], [0.25, 0.125])
    a, b = (model.input((count,), np.int8, scale, zero_point(random)) for scale in scales)
    scale = max(scales) * pick(random, 1, 2, 2 ** random.uniform(-3, 3), 2 ** random.uniform(0, 1))
    layers.add(
        model, a, b, scale, zero_point(random), int(random.integers(4)), pick(random, 0, 0, 1)
    )
    inputs = [half.astype(np.int8)[None] for half in np.divmod(np.arange(count), 256)]
    assert_bit_exact(model.save(path), inputs, cpus=("generic", "cortex-m55"))


@given(random=seeds)
def test_softmax(path, random):
    model = TfliteModel()
    shape = *pick(random, (1,), (40,), (3, 5)), pick(random, 1, 2, 10, 37, 300)
    source = model.input(shape, np.int8, 2 ** random.uniform(-10, 2), zero_point(random))
    layers.softmax(model, source, pick(random, 1.0, 0.3, 2.5), pick(random, np.int8, np.int16))
    assert_bit_exact(model.save(path))
