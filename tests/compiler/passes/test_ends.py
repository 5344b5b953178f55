"""`--quantized-io`."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import DIGITS, kiln
from tests.support.harness import noise
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import TfliteModel, reference

QDQ = """(float[1,5,4,3] x) => (float[1,10,2] y) {
    image = Transpose<perm=[0,3,1,2]>(x)
    q = QuantizeLinear(image, scale, zero) real = DequantizeLinear(q, scale, zero)
    w = DequantizeLinear(codes, step) t = Conv<strides=[1,2]>(real, w)
    r = QuantizeLinear(t, wide, zero) back = DequantizeLinear(r, wide, zero)
    y = Reshape(back, shape) }"""


@pytest.mark.parametrize("zero", [np.int8(-7), np.uint8(120)])
def test_onnx(tmp_path, zero):
    scales = {"scale": 0.03, "step": 0.01, "wide": 0.05}
    constants = {name: np.float32(value) for name, value in scales.items()} | {"zero": zero}
    codes, shape = (noise(2, 3, 1, 1) * 40).astype(np.int8), np.array([1, 10, 2])
    path = onnx_model(tmp_path / "m.onnx", QDQ, codes=codes, shape=shape, **constants)
    bundle, x = tk.compile(path, quantized_io=True), noise(1, 5, 4, 3)
    (source,), (result,) = bundle.inputs, bundle.outputs
    assert (source.dtype, source.scale, source.zero_point) == (zero.dtype, constants["scale"], zero)
    assert not bundle.manifest["uses_float"]
    got = result.dequantize(tk.load(bundle)(source.encode(x)))
    np.testing.assert_allclose(got, reference(path, [x[None]])[0][0], atol=0.0501)
    assert kiln("verify", path, "--board", "host", "--quantized-io").returncode == 0


def test_tflite(tmp_path):
    m, shape = TfliteModel(), (1, 6)
    codes = m.operator("QUANTIZE", [m.input(shape, "float32")], m.tensor(shape, "int8", 0.5, 3))
    doubled = m.operator("ADD", [codes, codes], m.tensor(shape, "int8", 0.5, -1), "AddOptions")
    m.operator("DEQUANTIZE", [doubled], m.tensor(shape, "float32"))
    model = tk.load(m.save(tmp_path / "m.tflite"), quantized_io=True)
    assert model(np.int8([[3, 4, 5, 0, -128, 127]])).tolist() == [[-1, 1, 3, -7, -128, 127]]
    assert "_OUTPUT0_SCALE" in (model.bundle.path / "m.h").read_text()


def test_ends_that_stay_float_are_named():
    with pytest.warns(UserWarning, match="stay float, since the model does not quantize them: "):
        tk.compile(DIGITS.with_name("digits_float.tflite"), quantized_io=True)
