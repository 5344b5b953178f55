"""Networks quantized by ONNX Runtime's own tool, against ONNX Runtime."""

import itertools
import re

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as ort

import tensorkiln as tk
from tensorkiln.samples import seeded_inputs
from tests.support import shared
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import reference

IMAGE = "float[1,4,7,6] x"
# Each is at most two operators that round, so that the bound stays tight.
NETWORKS = {
    "conv": (IMAGE, "t = Conv<pads=[1,0,2,1], strides=[2,1]>(x, w, b) y = Relu(t)"),
    "dilated": (IMAGE, "y = Conv<dilations=[2,1]>(x, w)"),
    "same": (IMAGE, 'y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w, b)'),
    "depthwise": (IMAGE, "y = Conv<group=4, pads=[1,1,1,1]>(x, dw)"),
    "conv1d": ("float[1,4,11] x", "y = Conv<pads=[2,0], dilations=[2]>(x, w1, b)"),
    "max_pool": (
        IMAGE,
        "t = Conv(x, w) y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(t)",
    ),
    "average": (IMAGE, "t = Conv(x, w) y = AveragePool<kernel_shape=[2,3]>(t)"),
    "global": (IMAGE, "t = Conv(x, w) y = GlobalAveragePool(t)"),
    "flatten": (IMAGE, "t = Conv(x, w) f = Flatten(t) y = Gemm<transB=1>(f, wide, b)"),
    "residual": (IMAGE, "t = Conv<group=4, pads=[1,1,1,1]>(x, dw) y = Add(t, x)"),
    "rank_0": (IMAGE, "t = Conv(x, w) y = Mul(t, half)"),
    "sigmoid": (IMAGE, "t = Conv(x, w) y = Sigmoid(t)"),
    "concat": (IMAGE, "t = Conv(x, w) u = Conv(x, w2, b) y = Concat<axis=1>(t, u)"),
    "softmax": ("float[3,150] x", "t = MatMul(x, tall) y = Softmax(t)"),
}
_PADS = "p = Constant<value_ints=[0,0,1,0,0,0,0,2]>()"
ONLY_QDQ = {
    "pad": (IMAGE, f"{_PADS} t = Conv(x, w) y = Pad(t, p)"),
    **{
        mode: (IMAGE, f'{_PADS} t = Conv(x, w) y = Pad<mode="{mode}">(t, p)')
        for mode in ("edge", "reflect")
    },
    "transposed": (IMAGE, "y = ConvTranspose<strides=[2,2]>(x, up)"),
}
SHAPES = {
    "up": (4, 5, 3, 2),
    "w": (6, 4, 3, 2),
    "w2": (6, 4, 3, 2),
    "b": (6,),
    "dw": (4, 1, 3, 3),
    "w1": (6, 4, 2),
    "wide": (6, 150),
    "tall": (150, 6),
    "half": (),
    "ones": (6, 1, 1, 1),
}
FORMS = {
    "int16": (ort.QuantFormat.QDQ, ort.QuantType.QInt16, True),
    "qdq": (ort.QuantFormat.QDQ, ort.QuantType.QInt8, True),
    "qoperator": (ort.QuantFormat.QOperator, ort.QuantType.QUInt8, False),
}


class Samples(ort.CalibrationDataReader):
    def __init__(self, x):
        self._samples = iter({"x": sample} for sample in x)

    def get_next(self):
        return next(self._samples, None)


def quantized(tmp_path, network, form):
    random, (source, body) = np.random.default_rng(0), network
    used = body.replace(",", " ").replace(")", " ").split()
    weights = {
        key: np.asarray(random.normal(0, 0.1, s), "f4") for key, s in SHAPES.items() if key in used
    }
    plain = onnx_model(tmp_path / "f.onnx", f"({source}) => (y) {{ {body} }}", **weights)
    model = onnx.load(plain)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(onnx.shape_inference.infer_shapes(model), plain)
    (x,), path = seeded_inputs(tk.compile(plain).inputs, 12), tmp_path / "q.onnx"
    layout, activations, per_channel = FORMS[form]
    ort.quantize_static(
        plain, path, Samples(x), layout, per_channel=per_channel, activation_type=activations
    )

    return path, x


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *itertools.product(NETWORKS, ("qdq", "qoperator")),
        *((name, "qdq") for name in ONLY_QDQ),
        *((name, "int16") for name in ("conv", "depthwise", "flatten", "residual", "pad")),
    ],
)
def test_it_is_within_a_step_an_operator_and_has_no_float_inside(tmp_path, name, form):
    path, x = quantized(tmp_path, (NETWORKS | ONLY_QDQ)[name], form)
    f, (expected,) = tk.load(path), reference(path, [x])
    step = np.diff(np.unique(expected)).min()
    assert np.abs(f(x) - expected).max() <= 2.01 * step
    assert np.abs(f(x) - expected).mean() < 0.2 * step
    kernels = f.bundle.sources[0].read_text().partition("---- Layers")[2]
    assert len(re.findall(r"float \*\w", kernels)) == 2, "only the two ends"


@pytest.mark.parametrize("name", ["micro_kws_m_qdq", "micro_kws_m_qoperator"])
def test_a_real_network_runs_in_tflites_layout(name):
    path = shared(f"models/public/{name}.onnx")
    f, twin = tk.load(path), tk.compile(shared("models/public/micro_kws_m_int8.tflite"))
    assert "TOPI" not in {layer["kernel"] for layer in f.bundle.manifest["layers"]}
    assert f.bundle.arena_bytes == twin.arena_bytes
    # Inputs so small that the softmax does not saturate.
    inputs = [seeded_inputs(f.inputs, 20)[0] * 0.01]
    (expected,) = reference(path, inputs)
    assert np.abs(f(*inputs) - expected).max() <= 16 / 255


def test_layers_are_named_for_what_they_compute(tmp_path):
    layers = tk.compile(quantized(tmp_path, NETWORKS["max_pool"], "qdq")[0]).manifest["layers"]
    names = [each["name"].split()[1] for each in layers if each["arithmetic"] == "int8"]
    assert names == ["Transpose", "Conv", "MaxPool", "Transpose"]


def test_an_operator_that_runs_in_float_is_named_with_the_reason(tmp_path):
    network = IMAGE, "t = Conv(x, w) u = LRN<size=3>(t) y = Conv<group=6>(u, ones)"
    with pytest.warns(UserWarning, match="(?s)(?=.*LRN)(?=.*no integer kernel)"):
        tk.compile(quantized(tmp_path, network, "qdq")[0])
