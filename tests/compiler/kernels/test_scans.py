"""Running sums, ranking, and scattering to known places, against ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import UnsupportedError
from tests.support.harness import assert_bit_exact, noise
from tests.support.onnx_models import onnx_model
from tests.support.optional import with_sweep


def test_running_sums_and_rankings_with_many_ties(tmp_path):
    graph = """(float[2,37,3] x) => (float[2,37,3] up, float[2,37,3] down, float[2,9,3] high,
            int64[2,9,3] at, float[2,37,3] low, int64[2,37,3] order, int64[2,37,1] best) {
        high, at = TopK<axis=1>(x, nine) low, order = TopK<axis=-2, largest=0>(x, all)
        most, best = TopK(x, one)
        down = CumSum<exclusive=1, reverse=1>(x, axis) up = CumSum(x, axis) }"""
    counts = {"nine": np.array([9]), "all": np.array([37]), "one": np.array([1])}
    path = onnx_model(tmp_path / "m.onnx", graph, axis=np.array(1), **counts)
    assert_bit_exact(path, [np.round(noise(8, 2, 37, 3) * 3) + 0], ["generic"])


def grid(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1)


SCATTERS = {
    "a slice by elements": (grid([1], range(4), range(2, 5), range(7)), 0),
    "strides": (grid([0, 1], [3, 1], [0, 2, 4]), 0),
    "no pattern": (grid([0], [0, 1, -1], range(5), [2]), 6),
    "one run": (np.array([[1]]), 0),
}


@pytest.mark.parametrize(
    "name",
    with_sweep(["a slice by elements", "no pattern"], SCATTERS),
)
def test_a_scatter_to_known_places_is_a_copy(tmp_path, name):
    indices, table_bytes = SCATTERS[name]
    shape = indices.shape[:-1] + (2, 4, 5, 7)[indices.shape[-1] :]
    graph = f"""(float[2,4,5,7] x, float{list(shape)} u) => (float[2,4,5,7] y, float[2,4,5,7] z) {{
        y = ScatterND(x, at, u) v = Neg(u) z = ScatterND(x, at, v) }}"""
    path = onnx_model(tmp_path / "m.onnx", graph, at=indices)
    assert_bit_exact(path, [noise(2, 2, 4, 5, 7), noise(2, *shape)], ["generic"])
    bundle = tk.compile(path, name="m")
    assert bundle.parameter_bytes == table_bytes
    assert bundle.arena_bytes <= 4 * (2 * 280 + np.prod(shape)) + 32  # the second is in place


def test_a_scatter_outside_its_tensor_is_refused(tmp_path):
    graph = "(float[3] x, float[1] u) => (float[3] y) { y = ScatterND(x, at, u) }"
    with pytest.raises(UnsupportedError, match="an index is out of range"):
        tk.compile(onnx_model(tmp_path / "m.onnx", graph, at=np.array([[3]])))
