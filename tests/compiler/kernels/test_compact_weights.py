import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import UnsupportedError
from tests.support import shared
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
