"""Operators that have no code of their own, against LiteRT and ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import CallError
from tests.support import integer_layers as layers
from tests.support.harness import assert_close, noise
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import RELU6, SAME, VALID, TfliteModel, slid


@pytest.mark.parametrize("padding", [SAME, VALID])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize(
    ("kind", "channels"), [("Conv2D", 3), ("DepthwiseConv2D", 3), ("DepthwiseConv2D", 1)]
)
def test_float_convolutions(tmp_path, kind, channels, stride, dilation, padding):
    model, is_plain = TfliteModel(), kind == "Conv2D"
    weights = noise(6, 3, 2, channels) if is_plain else noise(1, 3, 2, 6)
    operands = [
        model.input((1, 8, 7, channels), np.float32),
        *map(model.constant, (weights, noise(6))),
    ]
    shape = 1, slid(8, 3, stride, dilation, padding), slid(7, 2, 1, dilation, padding), 6
    model.operator(
        "CONV_2D" if is_plain else "DEPTHWISE_CONV_2D",
        operands,
        model.tensor(shape, np.float32),
        f"{kind}Options",
        padding=padding,
        strideH=stride,
        strideW=1,
        dilationHFactor=dilation,
        dilationWFactor=dilation,
        fusedActivationFunction=RELU6,
        **({} if is_plain else {"depthMultiplier": 6 // channels}),
    )
    assert_close(model.save(tmp_path / "m.tflite"))


@pytest.mark.parametrize("kind", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_float_pools_leave_padding_out(tmp_path, kind):
    model = TfliteModel()
    layers.pool(model, model.input((1, 7, 6, 2), np.float32), kind, (3, 4), (2, 1))
    assert_close(model.save(tmp_path / "m.tflite"))


def test_flattening_dense_and_softmax_beta_with_unnamed_tensors(tmp_path):
    model = TfliteModel()
    operands = [model.input((1, 2, 3, 2), np.float32), model.constant(noise(5, 12)), -1]
    logits = model.tensor((1, 5), np.float32)
    model.operator("FULLY_CONNECTED", operands, logits, "FullyConnectedOptions")
    model.operator(
        "SOFTMAX", [logits], model.tensor((1, 5), np.float32), "SoftmaxOptions", beta=0.3
    )
    for tensor in model.graph.tensors:
        tensor.name = ""
    assert_close(model.save(tmp_path / "m.tflite"))


@pytest.mark.parametrize(
    "body",
    [
        "y = Erf(x)",
        "t = Tanh(x) s = Sigmoid(t) y = Mul(s, x)",
        "y = LogSoftmax<axis=0>(x)",
        "t = MatMul(x, w) y = Relu(t)",
        "y = LayerNormalization(x, b, b)",
        "m = ReduceMean(x) y = Sub(x, m)",
        "c = Greater(x, b) y = Where(c, x, b)",
        "t = Transpose(x) u = Gemm<transA=1>(t, w, b) y = Softplus(u)",
    ],
)
def test_onnx_operators(tmp_path, body):
    graph = f"(float[3,5] x) => (float[3,5] y) {{ {body} }}"
    assert_close(onnx_model(tmp_path / "m.onnx", graph, w=noise(5, 5), b=noise(5)))


def test_fused_operators_need_no_intermediate_tensors(tmp_path):
    graph = "(float[8,64] x) => (float[8,8] y) { t = MatMul(x, w) u = Add(t, b) y = Relu(u) }"
    bundle = assert_close(onnx_model(tmp_path / "m.onnx", graph, w=noise(64, 8), b=noise(8)))
    names = [buffer["name"] for buffer in bundle.manifest["buffers"]]
    assert [name for name in names if not name.startswith("scratch of")] == ["x", "y"]


def test_outputs_that_are_an_input_a_constant_and_each_other(tmp_path):
    graph = """(float[4] x, float[4] unused) => (float[4] a, float[4] b, float[4] c, float[4] d) {
        a = Identity(x) b = Neg(w) c = Relu(x) d = Identity(c) }"""
    assert_close(onnx_model(tmp_path / "m.onnx", graph, w=noise(4)))


@pytest.mark.parametrize("value", [1.0000001, 1e-45, 3.4028235e38, -np.inf, 0.1])
def test_constants_inside_kernels_are_exact(tmp_path, value):
    graph = "(float[2] x) => (float[2] y) { y = Mul(x, c) }"
    f = tk.load(onnx_model(tmp_path / "m.onnx", graph, c=np.array(value, np.float32)))
    assert f([1, -1]).tobytes() == np.array([value, -value], np.float32).tobytes()


def test_an_index_out_of_range_is_an_error_code(tmp_path):
    graph = "(int64[2] i) => (float[2,3] y) { y = Gather(w, i) }"
    f = tk.load(onnx_model(tmp_path / "m.onnx", graph, w=noise(4, 3)))
    for bad in (4, -5, 2**32, -(2**62)):
        with pytest.raises(CallError, match="index in the data is out of range"):
            f([0, bad])
    np.testing.assert_array_equal(f([3, -4]), noise(4, 3)[[3, 0]])


def test_integer_division_by_zero_is_an_error_code(tmp_path):
    graph = "(int32[2] a, int32[2] b) => (int32[2] y) { y = Div(a, b) }"
    f = tk.load(onnx_model(tmp_path / "m.onnx", graph))
    assert f([7, -7], [2, 2]).tolist() == [3, -3]
    with pytest.raises(CallError, match="divided by zero"):
        f([1, 1], [1, 0])
    with pytest.raises(CallError, match="overflows"):
        f([1, -(2**31)], [1, -1])
