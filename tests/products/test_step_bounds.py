"""No input makes a step longer than its bound: the meter tries those that take the longest ways."""

import re

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.bundle import Bundle
from tensorkiln.compiler.codegen.timing import StepCosts
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.errors import InputError, SliceError
from tensorkiln.meter.steps import bound_stretches, time_steps
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options
from tensorkiln.support.folders import write_folder
from tests.compiler.importers.test_classical import model
from tests.support.harness import noise
from tests.support.onnx_models import onnx_model
from tests.support.optional import with_sweep

CORES = [*(f"cortex-m{n}" for n in ("0plus", 3, 4, 7, 23, 33, 55)), "rv32imc"]
DEPTH = 60


def hostile(spec):
    """Any bits, subnormals, and ordinary, large and huge values."""
    random = np.random.default_rng(0)
    if spec.dtype != "float32":
        return random.integers(0, 100, (6, *spec.shape)).astype(spec.dtype)
    bits = random.integers(0, 2**32, spec.shape, np.uint32).view(np.float32)
    scaled = (random.uniform(-1, 1, spec.shape) * scale for scale in (1e-43, 1, 10, 1000, 1e38))
    return np.stack([bits, *map(np.float32, scaled)])


def functions(path):
    graph = """(float[12] x) => (float[60] y) {
        a = Sin(x) b = Tanh(x) c = Log(x) d = Div(x, a) e = Sqrt(x)
        y = Concat<axis=0>(a, b, c, d, e) }"""
    return onnx_model(path, graph)


def dense(path):
    graph = "(float[1,12] x) => (float[1,5] y) { a = MatMul(x, w) b = Relu(a) y = Softmax(b) }"
    return onnx_model(path, graph, w=noise(12, 5))


def lopsided_tree(path):
    """A chain of splits, which only a value over 100 follows to its end."""
    splits, leaves = list(range(DEPTH)), list(range(DEPTH, 2 * DEPTH + 1))
    zeros = [0] * len(leaves)
    tree = {
        "nodes_treeids": [0] * DEPTH + zeros,
        "nodes_nodeids": splits + leaves,
        "nodes_featureids": [0] * DEPTH + zeros,
        "nodes_modes": ["BRANCH_LEQ"] * DEPTH + ["LEAF"] * len(leaves),
        "nodes_values": [40.0 + n for n in splits + leaves],
        "nodes_truenodeids": leaves[:-1] + zeros,
        "nodes_falsenodeids": [*splits[1:], leaves[-1], *zeros],
        "target_treeids": zeros,
        "target_nodeids": leaves,
        "target_ids": zeros,
        "target_weights": list(map(float, leaves)),
        "n_targets": 1,
    }
    graph = "(float[6,1] x) => (float[6,1] y) { y = TreeEnsembleRegressor(x) }"
    return model(path, graph, {"y": tree})


def suppression(path):
    """The compiler's own inputs have no score over this threshold."""
    graph = """(float[1,20,4] boxes, float[1,1,20] scores) => (int64[N,3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    limits = {"most": np.int64([8]), "overlap": np.float32([0.5]), "least": np.float32([8])}
    return onnx_model(path, graph, **limits)


def embedding(path):
    graph = "(int32[9] i) => (int8[9,37] y) { y = Gather(table, i) }"
    return onnx_model(path, graph, table=np.int8(noise(100, 37) * 9))


MODELS = [functions, dense, lopsided_tree, suppression, embedding]
USUAL = [
    (functions, "cortex-m3"),
    (functions, "rv32imc"),
    (dense, "cortex-m7"),
    (lopsided_tree, "cortex-m4"),
    (suppression, "cortex-m0plus"),
]


@pytest.mark.parametrize(
    ("build", "cpu"), with_sweep(USUAL, [(build, cpu) for build in MODELS for cpu in CORES])
)
def test_each_stretch_on_its_own(tmp_path, build, cpu):
    """In a whole step, the slack of one stretch could hide the excess of another."""
    file, trials = ModelFile.read(build(tmp_path / "m.onnx")), []

    def bounds(files):
        trials.append((files, bound_stretches(files)))
        return trials[-1][1]

    with pytest.raises(SliceError):
        compile_model(file, Options.resolve(file, cpu, name="m", slice=100), bounds)
    ((files, found),) = trials
    write_folder(tmp_path / "m", files)
    bundle, costs = Bundle.open(tmp_path / "m"), StepCosts.of(*found, 100).costs
    runs, _, _ = time_steps(bundle, list(map(hostile, bundle.inputs)))
    stretches = [stretch for run in runs for stretch in run]
    assert [(pause, cycles) for pause, cycles in stretches if cycles > costs[pause]] == []
    # The widest gap is a tree's on a Cortex-M7, where each lookup is charged five misses.
    assert max(costs.values()) < 25 * max(cycles for _, cycles in stretches)


@pytest.mark.parametrize("cpu", with_sweep(["cortex-m4"], ["cortex-m7", "cortex-m33", "rv32imc"]))
def test_a_sine_of_large_values(tmp_path, cpu):
    path = onnx_model(tmp_path / "m.onnx", "(float[64] x) => (float[64] y) { y = Sin(x) }")
    bundle = tk.compile(path, cpu, name="m", slice=5000)
    given = np.float32([np.linspace(500, 1000, 64), np.geomspace(1e9, 1e38, 64)])
    runs, _, (output,) = time_steps(bundle, [given])
    worst = int(re.search(r"M_WORST_STEP (\d+)", bundle.files()["m.h"].decode())[1])
    assert max(cycles for run in runs for _, cycles in run) <= worst <= 5000
    np.testing.assert_allclose(output, np.sin(np.float64(given)), rtol=1e-6)


def test_a_loop_with_no_bound_is_refused(tmp_path):
    path = onnx_model(tmp_path / "m.onnx", "(double[4] x) => (double[4] y) { y = Sin(x) }")
    with pytest.raises(InputError, match=r"cannot bound the time of #0 Sin.*rem_pio2.* has a loop"):
        tk.compile(path, "cortex-m4", slice=1_000_000)
