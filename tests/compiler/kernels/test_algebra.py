"""What holds for unbounded numbers, but not for floats or for integers that wrap."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.onnx_models import onnx_model

FLOATS = np.float32([0.3, 1.6, -7.2, np.inf, -np.inf, np.nan])
BIG, ZERO, ENDLESS = np.float32(2**23), np.float32(0), np.float32(np.inf)
CASES = {
    "t = Add(x, big) y = Sub(t, big)": lambda x: (x + BIG) - BIG,
    "y = Mul(x, zero)": lambda x: x * ZERO,
    "y = Div(zero, x)": lambda x: ZERO / x,
    "y = Sub(x, x)": lambda x: x - x,
    "y = Div(x, x)": lambda x: x / x,
    "t = Equal(x, x) y = Cast<to=1>(t)": lambda x: x == x,
    "t = LessOrEqual(x, x) y = Cast<to=1>(t)": lambda x: x <= x,
    "t = Less(x, zero) u = Not(t) y = Cast<to=1>(u)": lambda x: ~(x < 0),
    "t = Add(x, big) u = Less(x, t) y = Cast<to=1>(u)": lambda x: x < x + BIG,
    "t = Less(x, endless) y = Cast<to=1>(t)": lambda x: x < ENDLESS,
}


@pytest.mark.parametrize("around", ["Identity", "Transpose"])  # the second makes TVM fuse it
@pytest.mark.parametrize("body", CASES)
def test_floats(tmp_path, body, around):
    graph = f"(float[2,3] a) => (float[?,?] y) {{ x = {around}(a) {body} }}"
    named = {"big": BIG, "zero": ZERO, "endless": ENDLESS}
    f = tk.load(onnx_model(tmp_path / "m.onnx", graph, **named))
    given = FLOATS.reshape(2, 3)
    with np.errstate(all="ignore"):
        expected = CASES[body](given.T if around == "Transpose" else given)
    np.testing.assert_array_equal(f(given), expected)


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_integers_wrap(tmp_path, dtype):
    graph = f"({dtype}[2] x) => (bool[2] y) {{ t = Add(x, one) y = Less(x, t) }}"
    f = tk.load(onnx_model(tmp_path / "m.onnx", graph, one=np.ones((), dtype)))
    assert f(np.array([5, np.iinfo(dtype).max], dtype)).tolist() == [True, False]


@pytest.mark.parametrize(("kind", "end"), [("ReduceMax", -np.inf), ("ReduceMin", np.inf)])
def test_reductions_over_infinities(tmp_path, kind, end):
    f = tk.load(
        onnx_model(tmp_path / "m.onnx", f"(float[3] x) => (float[1] y) {{ y = {kind}(x) }}")
    )
    assert f(np.float32([end] * 3)).tolist() == [end]


def test_the_exponential_over_its_whole_range(tmp_path):
    x = np.float32([*np.linspace(-110, 95, 99995), 0, np.inf, -np.inf, np.nan, 1e-9])
    f = tk.load(onnx_model(tmp_path / "m.onnx", "(float[100000] x) => (y) { y = Exp(x) }"))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(f(x), np.exp(x.astype(float)).astype("f4"), 2.4e-7, 3e-45)
