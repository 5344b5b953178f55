"""The meter against the yardstick, which shares no code with it."""

import json
import sys

import pytest

import tensorkiln as tk
from tensorkiln.meter import measure
from tensorkiln.samples import seeded_inputs
from tests.support import run, shared
from tests.support.networks import NETWORKS

CORES = ("cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m55", "rv32imc")


def assert_agrees(model, cpu, folder):
    bundle = tk.compile(model, cpu)
    (sample,) = seeded_inputs(bundle.inputs, 1)
    sample.tofile(folder / "inputs.bin")
    yardstick = [sys.executable, "-B", shared("yardstick/measure.py")]
    theirs = json.loads(run(*yardstick, bundle.path, cpu, folder / "inputs.bin"))
    ours = measure(bundle, inputs=[sample])
    for figure in ("cycles", "ram", "flash"):
        assert getattr(ours, figure) == pytest.approx(theirs[figure], rel=0.02), figure
    assert len(ours.layers) == len(bundle.manifest["layers"])
    assert min(ours.layers) > 0


@pytest.mark.parametrize("cpu", CORES)
def test_an_integer_network(tmp_path, cpu):
    assert_agrees(NETWORKS["inverted_residuals"]().save(tmp_path / "m.tflite"), cpu, tmp_path)


@pytest.mark.parametrize("model", ["converted/cnn_float.onnx", "converted/gru_float.tflite"])
def test_a_float_network(tmp_path, model):
    assert_agrees(shared(f"models/{model}"), "cortex-m4", tmp_path)
