"""What follows a product becomes part of it, against ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.harness import assert_close, noise
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import reference

NORM = {
    "gain": noise(4),
    "offset": noise(4)[::-1],
    "mean": noise(4) / 2,
    "variance": noise(4) ** 2 + 1,
}
# As PyTorch exports a network that was trained with seven bits.
FAKE = """(float[1,3,9,9] x) => (float[1,4,7,7] y) {
    q = QuantizeLinear(x, scale, middle) c = Clip(q, , top)
    real = DequantizeLinear(c, scale, middle)
    codes = QuantizeLinear<axis=0>(w, steps, zeros)
    filters = DequantizeLinear<axis=0>(codes, steps, zeros)
    t = Conv(real, filters) u = Div(t, divisor)
    n = BatchNormalization(u, gain, offset, mean, variance) r = Relu(n)
    r_q = QuantizeLinear(r, scale, zero) r_c = Clip(r_q, , top)
    y = DequantizeLinear(r_c, scale, zero) }"""


def test_a_batch_norm_joins_its_convolution(tmp_path):
    graph = """(float[1,1,5,5] x) => (float[1,4,1,1] y) {
        t = Conv(x, w, mean)
        n = BatchNormalization(t, gain, offset, mean, variance) y = Relu(n) }"""
    bundle = assert_close(onnx_model(tmp_path / "m.onnx", graph, w=noise(4, 1, 5, 5), **NORM))
    assert len(bundle.manifest["layers"]) == 1


def test_a_bias_that_is_taken_off_again_still_rounds_the_sum(tmp_path):
    graph = "(float[1,1] x) => (float[1,2] y) { t = MatMul(x, w) u = Add(t, c) y = Add(u, minus) }"
    large = np.float32([2**24, 2**23])
    path = onnx_model(tmp_path / "m.onnx", graph, w=np.float32([[1, 1]]), c=large, minus=-large)
    assert tk.load(path)([[0.3]]).tolist() == [[0, 0]]


def test_a_constant_on_the_left(tmp_path):
    graph = "(float[2,5,3] x) => (float[2,4,3] y) { y = MatMul(w, x) }"
    bundle = assert_close(onnx_model(tmp_path / "m.onnx", graph, w=noise(4, 5)))
    assert "TOPI" not in [layer["kernel"] for layer in bundle.manifest["layers"]]


@pytest.mark.filterwarnings("error")  # nothing runs in float
def test_fake_quantization_runs_on_integers(tmp_path):
    assert NORM["gain"].min() < 0
    constants = {"w": noise(4, 3, 3, 3), "steps": np.float32([0.02, 0.03, 0.01, 0.02])}
    constants |= {"zeros": np.zeros(4, np.int8), "divisor": noise(1, 4, 1, 1) ** 2 + 1}
    constants |= {"scale": np.float32(0.02), "middle": np.uint8(64), "zero": np.uint8(0)}
    path = onnx_model(tmp_path / "m.onnx", FAKE, top=np.uint8(127), **constants, **NORM)
    x = noise(1, 3, 9, 9)
    expected = reference(path, [x[None]])[0][0]
    assert expected.max() == pytest.approx(127 * 0.02)
    np.testing.assert_allclose(tk.load(path)(x), expected, atol=0.0201)
