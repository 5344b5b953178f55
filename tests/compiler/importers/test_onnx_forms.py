"""Old opsets and unusual forms that ONNX's own tests leave out, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.errors import ModelError, UnsupportedError
from tests.support.harness import assert_close, noise
from tests.support.onnx_models import onnx_model


def model(tmp_path, body, opset=18, shape="1,2,5,6", **weights):
    graph = f"(float[{shape}] x) => (y) {{ {body} }}"
    return onnx_model(tmp_path / "m.onnx", graph, opset, **weights)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (8, "Upsample<{}, scales=[1.0,1.0,2.0,3.0]>(x)"),
        (9, "Upsample<{}>(x, up)"),
        (10, "Resize<{}>(x, odd)"),
        (11, "Resize<{}>(x, none, odd)"),
        (11, 'Resize<{}, coordinate_transformation_mode="align_corners">(x, none, none, sizes)'),
        (13, 'Resize<{}, coordinate_transformation_mode="pytorch_half_pixel">(x, , , sizes)'),
        (18, "Resize<{}>(x, , odd)"),
    ],
)
def test_resizing_uses_the_scales_as_given(tmp_path, opset, call, mode):
    arrays = {
        "up": np.float32([1, 1, 2.5, 3]),
        "odd": np.float32([1, 1, 1.7, 0.6]),
        "none": np.float32([]),
        "sizes": np.array([1, 2, 1, 9]),
    }
    assert_close(model(tmp_path, "y = " + call.format(f'mode="{mode}"'), opset, **arrays))


@pytest.mark.parametrize("kind", ["Hardmax", "LogSoftmax", "Softmax"])
def test_an_old_softmax_of_a_constant_spans_the_later_axes(tmp_path, kind):
    assert_close(model(tmp_path, f"t = {kind}(k) y = Add(x, t)", 11, k=noise(2, 5, 6)))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Slice<starts=[1,-3], ends=[100,-1], axes=[1,3]>(x)"),
        (9, "y = Slice<starts=[0,1], ends=[1,2]>(x)"),
        (13, "k = Constant<value_int=3>() y = Pow(x, k)"),
        (11, "k = Constant<value=float[2] {1,2}>() t = Unsqueeze<axes=[2,1]>(k) y = Add(x, t)"),
        (11, "t = Unsqueeze<axes=[-1,0]>(x) y = Squeeze<axes=[5,1]>(t)"),
        (11, 'y = MaxPool<kernel_shape=[2,3], strides=[3,2], auto_pad="SAME_LOWER">(x)'),
        (
            9,
            "k = Constant<value=float[1,2,1,1] {1,5}>() v = Constant<value=float[2] {1,2}>() "
            "t = BatchNormalization(k, v, v, v, v) y = Add(x, t)",
        ),
        (14, "k = Constant<value_int=-2>() y = CumSum<exclusive=1, reverse=1>(x, k)"),
        (14, "k = Constant<value_int=0>() y = CumSum(x, k)"),
        (
            13,
            "i = ArgMax<axis=3>(x) n = Constant<value_int=6>() "
            "v = Constant<value_floats=[0.1,5.0]>() y = OneHot(i, n, v)",
        ),
        (9, "y, i = TopK<k=2>(x)"),
        (13, "r = Round(x) k = Constant<value_ints=[4]>() v, y = TopK<axis=2, largest=0>(r, k)"),
    ],
)
def test_forms_that_tvm_does_not_know(tmp_path, opset, body):
    assert_close(model(tmp_path, body, opset))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = ReduceL2<noop_with_empty_axes=1>(x)", "noop_with_empty_axes"),
        ('y = Resize<mode="cubic">(x, , odd)', "whole sizes"),
    ],
)
def test_what_tvm_gets_wrong_is_refused(tmp_path, body, reason):
    with pytest.raises(UnsupportedError, match=reason):
        tk.compile(model(tmp_path, body, odd=np.float32([1, 1, 1.7, 0.6])))


def test_codes_may_be_reshaped_across_their_stored_axes(tmp_path):
    body = """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        b = Transpose(a) c = Reshape(b, sizes) d = Transpose(c) e = Neg(d)
        r = QuantizeLinear(e, s, z) y = DequantizeLinear(r, s, z)"""
    arrays = {"s": np.array(0.05, "f4"), "z": np.array(0, "i1"), "sizes": np.array([4, 6])}
    assert_close(model(tmp_path, body, shape="4,6", **arrays))


@pytest.mark.parametrize("shape", [(3,), (1, 3), (3, 1), (3, 3)])
def test_qgemms_bias_takes_the_scale_of_its_column(tmp_path, shape):
    body = "q = QuantizeLinear(x, s, z) y = com.microsoft.QGemm(q, s, z, w, ws, wz, b)"
    arrays = {
        "s": np.array(0.05, "f4"),
        "z": np.array(1, "i1"),
        "w": (noise(3, 3) * 20).astype("i1"),
        "ws": np.float32([0.01, 0.02, 0.03]),
        "wz": np.zeros(3, "i1"),
        "b": (noise(*shape) * 200).astype("i4"),
    }
    proto = onnx.load(path := model(tmp_path, body, shape="3,3", **arrays))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(proto, path)
    assert_close(path)


def test_qlinear_matmul_scales_its_first_factor_by_row(tmp_path):
    body = "q = Cast<to=3>(x) y = QLinearMatMul(q, s, zs, w, one, z, one, z)"
    arrays = {"s": np.float32([1, 10]), "zs": np.zeros(2, "i1"), "w": np.eye(2, dtype="i1")}
    path = model(tmp_path, body, shape="2,2", one=np.array(1, "f4"), z=np.array(0, "i1"), **arrays)
    assert tk.load(path)(np.float32([[1, 2], [3, 4]])).tolist() == [[1, 2], [30, 40]]


def test_a_regressor_takes_a_vector_as_one_row(tmp_path):
    body = "y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0,3.0]>(x)"
    assert_close(model(tmp_path, body, shape="3"))


def doubling_functions(tmp_path, depth):
    header = '<domain: "custom", opset_import: ["" : 18, "custom" : 1]>'
    functions = [f"{header} F0 (a) => (b) {{ b = Sin(a) }}"] + [
        f"{header} F{i + 1} (a) => (b) {{ t = custom.F{i}(a) b = custom.F{i}(t) }}"
        for i in range(depth)
    ]
    graph = f"(float[3] x) => (float[3] y) {{ y = custom.F{depth}(x) }}"
    return onnx_model(tmp_path / "m.onnx", "\n".join([graph, *functions]))


def test_a_models_own_functions_are_inlined_within_the_limit(tmp_path):
    assert_close(doubling_functions(tmp_path, 2))
    with pytest.raises(ModelError, match="over 20,000 nodes"):
        tk.compile(doubling_functions(tmp_path, 40))
