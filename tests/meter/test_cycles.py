"""The meter against the yardstick, which shares no code with it."""

import contextlib
import json
import sys

import pytest

import tensorkiln as tk
from tensorkiln.meter import measure
from tensorkiln.samples import seeded_inputs
from tests.support import DIGITS, run, shared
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


@pytest.mark.parametrize(("cpu", "is_trapped"), [("cortex-m0plus", True), ("cortex-m3", False)])
def test_the_rig_traps_unaligned_access_where_the_core_does(tmp_path, cpu, is_trapped):
    bundle = tk.compile(DIGITS, cpu, output=tmp_path)
    source, start = bundle.sources[0], "uint8_t *const memory = arena->bytes;"
    load = '__asm__ volatile("ldr r3, [%0]" : : "l"(memory + 1) : "r3");'
    source.write_text(source.read_text().replace(start, start + load))
    with pytest.raises(tk.DeviceError) if is_trapped else contextlib.nullcontext():
        assert measure(bundle).cycles > 0
