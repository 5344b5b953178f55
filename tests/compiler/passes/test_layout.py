"""Channels-first graphs run with their channels last, and are transposed only at their ends."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.harness import assert_close, noise, run_bundle
from tests.support.onnx_models import onnx_model

BETWEEN = {
    "elementwise": "u = Sigmoid(t) v = Mul(u, t)",
    "broadcast": "v = Mul(t, gains)",
    "pool": "v = AveragePool<kernel_shape=[2,2], pads=[1,1,0,0]>(t)",
    "pad": "v = Pad(t, pads, half)",
    "concat": "u = Tanh(t) v = Concat<axis=3>(t, u)",
    "reduction": "u = ReduceMax(t, one) v = Sub(t, u)",
    "and back": "u = Transpose<perm=[0,3,1,2]>(t) s = Abs(u) v = Transpose<perm=[0,2,3,1]>(s)",
}
CONSTANTS = {
    "gains": noise(4, 1, 1),
    "pads": np.int64([0, 0, 1, 0, 0, 0, 0, 2]),
    "half": np.float32(0.5),
    "one": np.int64([1]),
}


def transposes(bundle):
    return [each["name"] for each in bundle.manifest["layers"] if "Transpose" in each["name"]]


@pytest.mark.parametrize("name", BETWEEN)
def test_nothing_is_transposed_between_convolutions(tmp_path, name):
    graph = f"""(float[1,1,7,6] x) => (float[1,1,H,W] y) {{
        t = Conv(x, w) {BETWEEN[name]} y = Conv(v, last) }}"""
    used = {key: value for key, value in CONSTANTS.items() if key in BETWEEN[name]}
    weights = {"w": noise(4, 1, 3, 2), "last": noise(1, 4, 2, 2)}
    assert not transposes(assert_close(onnx_model(tmp_path / "m.onnx", graph, **weights, **used)))


def test_a_dense_layer_reads_the_image_as_it_lies(tmp_path):
    graph = """(float[1,3,5,4] x) => (float[1,2] y) {
        t = Conv(x, w) f = Flatten(t) y = Gemm<transB=1>(f, dense) }"""
    path = onnx_model(tmp_path / "m.onnx", graph, w=noise(4, 3, 2, 2), dense=noise(2, 48))
    (only,) = transposes(assert_close(path))
    assert only.startswith("#0 ")


def test_float_pools_and_elementwise_layers_stream(tmp_path):
    graph = """(float[1,1,64,16] x) => (float[1,16,1,1] y) {
        a = Conv<pads=[1,1,1,1]>(x, w) b = Sigmoid(a) c = Mul(b, gains)
        d = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(c) y = GlobalAveragePool(d) }"""
    path = onnx_model(tmp_path / "m.onnx", graph, w=noise(16, 1, 3, 3), gains=noise(16, 1, 1))
    fast, small = assert_close(path), tk.compile(path, name="m", optimize="ram")
    assert small.arena_bytes < fast.arena_bytes / 4
    x = [noise(2, 1, 1, 64, 16)]
    np.testing.assert_allclose(run_bundle(small, x)[0], run_bundle(fast, x)[0], 1e-4, 1e-5)
