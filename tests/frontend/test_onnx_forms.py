"""Old opsets and unusual forms that ONNX's own tests leave out, against ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import UnsupportedError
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
