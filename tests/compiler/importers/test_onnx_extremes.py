"""Quantized ONNX with extreme scales, biases and lengths, against the real values."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings

import tensorkiln as tk
from tests.support.choices import pick, seeds
from tests.support.harness import run_bundle
from tests.support.onnx_models import onnx_model

BODIES = {
    "Gemm<transB=1>(a, w, bias)": lambda a, b, w, bias: a @ w.T + bias,
    "Add(a, b)": lambda a, b, *_: a + b,
    "Mul(a, b)": lambda a, b, *_: a * b,
    "Identity(a)": lambda a, *_: a,
    "ReduceMean(a, last)": lambda a, *_: a.mean(-1, keepdims=True),
    "Softmax(a)": lambda a, *_: (
        (e := np.exp(a - a.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)
    ),
}


@pytest.mark.parametrize("body", BODIES)
@settings(max_examples=settings().max_examples // 2)
@given(random=seeds)
def test_it_is_within_a_step(tmp_path_factory, body, random):
    length, dtype = pick(random, 3, 64, 5000, 70000), pick(random, "int8", "int8", "int16")
    sa, sb, sw = np.float32(2 ** random.uniform(-20, 8, 3))
    limits, zero = np.iinfo(dtype), pick(random, 0, -128, 127)
    x, other = random.integers(limits.min, limits.max + 1, (2, 3, 1, length))
    x[1], x[2] = limits.max, limits.min
    w = pick(random, np.full((2, length), 127), random.integers(-127, 128, (2, length)))
    bias = np.float32(random.normal(size=2) * sa * sw * pick(random, 0.3, 1e3, 1e9))
    real = BODIES[body]((x - zero) * float(sa), (other - zero) * float(sb), w * float(sw), bias)
    sy = np.float32(np.abs(real).max() / limits.max * pick(random, 1, 1, 1e-2, 1e-7, 50) + 1e-30)
    graph = f"""({dtype}[1,{length}] x, {dtype}[1,{length}] other) => ({dtype}[1,N] y) {{
        a = DequantizeLinear(x, sa, zero) b = DequantizeLinear(other, sb, zero)
        w = DequantizeLinear(codes, sw) t = {body} y = QuantizeLinear(t, sy, zero) }}"""
    named = {"sa": sa, "sb": sb, "sw": sw, "sy": sy, "zero": np.array(zero, dtype)}
    named |= {"codes": np.int8(w), "bias": bias, "last": np.int64([-1])}
    path = onnx_model(tmp_path_factory.mktemp("extremes") / "m.onnx", graph, **named)
    with warnings.catch_warnings(action="ignore"):  # of those that run in float
        bundle = tk.compile(path, name="m")
    (got,) = run_bundle(bundle, [x.astype(dtype), other.astype(dtype)])
    expected = np.clip(real / float(sy) + zero, limits.min, limits.max)
    # In float32, the file's own arithmetic, a sum is known only to a share of its largest terms.
    rounding = (
        np.abs(real).max() / float(sy) * 2e-7 * np.sqrt(length) * bundle.manifest["uses_float"]
    )
    assert np.abs(got - expected).max() <= 1.01 + rounding


@pytest.mark.parametrize("length", [2304, 70001])
def test_a_long_sum_of_floats_does_not_drift(tmp_path, length):
    graph = f"(float[1,{length}] x) => (float[1,1] y) {{ y = ReduceMean(x, last) }}"
    f = tk.load(onnx_model(tmp_path / "m.onnx", graph, last=np.int64([-1])))
    assert f(np.full((1, length), 257.8933, np.float32)).item() == pytest.approx(257.8933, rel=1e-5)
