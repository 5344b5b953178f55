"""Float convolutions and products of awkward shapes on each kind of FPU, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given

import tensorkiln as tk
from tests.support.choices import pick, seeds
from tests.support.harness import run_bundle
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import reference


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("floats") / "model.onnx"


def assert_agrees(path, shape, random):
    inputs = [random.normal(size=(2, *shape)).astype(np.float32)]
    (expected,) = reference(path, inputs)
    for cpu in ("generic", pick(random, "cortex-m4", "cortex-m4", "cortex-m7"), "cortex-m55"):
        bundle = tk.compile(path, cpu, name="m")
        general = [each["name"] for each in bundle.manifest["layers"] if each["kernel"] == "TOPI"]
        assert all("Transpose for" in name for name in general)
        np.testing.assert_allclose(run_bundle(bundle, inputs)[0], expected, 1e-4, 2e-4, err_msg=cpu)


def normal(random, *shape):
    return random.normal(size=shape).astype(np.float32)


@given(random=seeds)
def test_conv(path, random):
    axes, groups = pick(random, 1, 2, 2), pick(random, 1, 1, 1, 2, 3)
    taps, strides, dilations, pads = (
        random.integers(low, high, count).tolist()
        for low, high, count in ((1, 5, axes), (1, 3, axes), (1, 3, axes), (0, 3, 2 * axes))
    )
    size = [(t - 1) * d + int(random.integers(1, 7)) for t, d in zip(taps, dilations, strict=True)]
    depth, filters = pick(random, 2, 3, 8, 21), groups * pick(random, 1, 3, 4, 9, 40)
    shape = [1, groups * depth, *size]
    graph = f"""(float{shape} x) => (float[{",".join("NCHW"[: 2 + axes])}] y) {{
        t = Conv<group={groups}, strides={strides}, dilations={dilations}, pads={pads}>(x, w, b)
        y = {pick(random, "Relu", "Identity")}(t) }}"""
    onnx_model(path, graph, w=normal(random, filters, depth, *taps), b=normal(random, filters))
    assert_agrees(path, shape, random)


@given(random=seeds)
def test_depthwise_along_a_signal(path, random):
    channels, taps, stride, dilation = random.integers([2, 1, 1, 1], [9, 16, 3, 3]).tolist()
    shape = [1, channels, (taps - 1) * dilation + int(random.integers(1, 20))]
    settings = (
        f"strides=[{stride}], dilations=[{dilation}], pads={random.integers(0, 4, 2).tolist()}"
    )
    graph = (
        f"(float{shape} x) => (float[N,C,L] y) {{ y = Conv<group={channels}, {settings}>(x, w) }}"
    )
    weights = normal(random, channels * pick(random, 1, 1, 2), 1, taps)
    assert_agrees(onnx_model(path, graph, w=weights), shape, random)


@given(random=seeds)
def test_product(path, random):
    shape = [pick(random, 1, 1, 2, 7, 10), pick(random, 1, 2, 5, 33, 300)]
    filters = pick(random, 1, 2, 7, 16, 130)
    graph = f"(float{shape} x) => (float[A,B] y) {{ t = MatMul(x, w) y = Add(b, t) }}"
    bias = normal(random, *pick(random, (filters,), (1, filters), ()))
    assert_agrees(
        onnx_model(path, graph, w=normal(random, shape[1], filters), b=bias), shape, random
    )


def test_relu_lets_nan_through(path):
    graph = "(float[1,2] x) => (float[1,2] y) { t = MatMul(x, w) y = Relu(t) }"
    f = tk.load(onnx_model(path, graph, w=np.eye(2, dtype=np.float32)))
    assert np.isnan(f([[np.nan, 1]])).all()
