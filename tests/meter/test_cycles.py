"""The meter against the yardstick, which shares no code with it."""

import contextlib
import json
import sys

import pytest

import tensorkiln as tk
from tensorkiln.cpus import CPUS
from tensorkiln.meter import measure
from tensorkiln.samples import seeded_inputs
from tests.support import DIGITS, run, shared
from tests.support.networks import NETWORKS
from tests.support.optional import some

CORES = ("cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m55", "rv32imc")


def by_yardstick(bundle, cpu, folder):
    (sample,) = seeded_inputs(bundle.inputs, 1)
    sample.tofile(folder / "inputs.bin")
    yardstick = [sys.executable, "-B", shared("yardstick/measure.py")]
    return json.loads(run(*yardstick, bundle.path, cpu, folder / "inputs.bin"))


def assert_agrees(model, cpu, folder):
    bundle = tk.compile(model, cpu, hardware={"flash_wait_states": 0})
    ours, theirs = measure(bundle), by_yardstick(bundle, cpu, folder)
    for figure in ("cycles", "ram", "flash"):
        assert getattr(ours, figure) == pytest.approx(theirs[figure], rel=0.02), figure
    assert len(ours.layers) == len(bundle.manifest["layers"])
    assert min(ours.layers) > 0


@pytest.mark.parametrize("cpu", some(CORES, every=2))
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


@pytest.mark.parametrize("wait_states", [0, 5], ids=["overflows the cache", "fits it"])
@pytest.mark.parametrize("network", ["inverted_residuals", "perceptron"])
def test_the_default_cortex_m4_is_the_stm32l4r5(tmp_path, network, wait_states):
    model = NETWORKS[network]().save(tmp_path / "m.tflite")
    bundle = tk.compile(model, "cortex-m4", hardware={"flash_wait_states": wait_states})
    ours = measure(bundle, hardware=CPUS["cortex-m4"].hardware)
    assert ours.cycles == pytest.approx(by_yardstick(bundle, "stm32l4r5", tmp_path)["cycles"], 0.02)
    assert sum(ours.data_waits) > 0.5 * 5 / 8 * bundle.parameter_bytes
    assert sum(ours.work) + sum(ours.waiting) == sum(ours.layers)
