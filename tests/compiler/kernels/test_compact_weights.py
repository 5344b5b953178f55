from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import UnsupportedError
from tensorkiln.meter.rig import RIGS
from tests.support import shared
from tests.support.harness import clang, noise, run_bundle, without_gnu
from tests.support.onnx_models import onnx_model

GRAPH = "(float[1,2] x) => (float[1,N] y) { y = MatMul(x, w) }"


@pytest.mark.parametrize(
    ("name", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("float16", np.float16)]
)
def test_every_finite_value_and_every_tie(tmp_path, name, dtype):
    exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    exact = np.unique(exact[np.isfinite(exact)])
    row = np.concatenate([exact, exact[:-1] / 2 + exact[1:] / 2])
    path = onnx_model(tmp_path / "m.onnx", GRAPH, w=np.stack([row, 0 * row]))
    f, plain = tk.load(path, weights=name), tk.compile(path)
    np.testing.assert_array_equal(f([[1, 0]])[0], row.astype(dtype).astype(np.float32))
    assert f.bundle.parameter_bytes * 2 == plain.parameter_bytes
    assert f.bundle.arena_bytes == plain.arena_bytes
    assert "const uint16_t" in f.bundle.sources[1].read_text()


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
def test_the_fast_tiles_widen_them(tmp_path, cpu):
    graph = """(float[7,37] x) => (float[7,10] y) {
        w = DequantizeLinear(codes, scales) t = MatMul(x, w) y = MatMul(t, second) }"""
    codes, scales, x = (noise(37, 12) * 30).astype(np.int8), noise(12) ** 2 + 0.1, noise(1, 7, 37)
    path = onnx_model(tmp_path / "m.onnx", graph, codes=codes, scales=scales, second=noise(12, 10))
    for name, dtype in (("bfloat16", ml_dtypes.bfloat16), ("float16", np.float16)):
        bundle = tk.compile(path, cpu, name="m", weights=name)
        assert all(layer["kernel"].startswith("V") for layer in bundle.manifest["layers"])
        expected = x @ (codes * scales) @ noise(12, 10).astype(dtype).astype(np.float32)
        soft_float = replace(RIGS[cpu], flags=["-mthumb", f"-mcpu={cpu}", "-mfloat-abi=soft"])
        for rig in (None, soft_float):
            np.testing.assert_allclose(run_bundle(bundle, [x], rig=rig)[0], expected, 1e-4, 1e-2)
        (in_c,) = run_bundle(bundle, [x], without_gnu(clang(cpu)))
        np.testing.assert_allclose(in_c, expected, 1e-4, 1e-2)


def test_a_weight_beyond_float16_is_an_error(tmp_path):
    path = onnx_model(tmp_path / "m.onnx", GRAPH, w=np.float32([[1, 70000], [2, 3]]))
    with pytest.raises(UnsupportedError, match="float16 cannot hold its weight 70000"):
        tk.compile(path, weights="float16")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("converted/mobilenet_v3_block_fp16", "float16"),
        ("converted/two_heads_dynamic", "int8"),
        ("mlperf-tiny/kws_hybrid", "int8"),
    ],
)
def test_small_weights_stay_small(name, dtype):
    path = shared(f"models/{name}.tflite")
    bundle = tk.compile(path)
    assert max(bundle.manifest["parameters"], key=lambda p: p["bytes"])["dtype"] == dtype
    assert bundle.parameter_bytes < 0.8 * path.stat().st_size
