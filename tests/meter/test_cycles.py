"""The meter against the yardstick, which shares no code with it."""

import contextlib
import json
import sys
from itertools import product

import pytest

import tensorkiln as tk
from tensorkiln.cpus import CPUS
from tensorkiln.meter import measure
from tensorkiln.samples import seeded_inputs
from tests.support import DIGITS, run, shared
from tests.support.networks import NETWORKS
from tests.support.optional import some, with_sweep

CHIPS = {"stm32l4r5": "cortex-m4", "stm32u575": "cortex-m33", "stm32h7a3": "cortex-m7"}
CORES = ("cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m55", "rv32imc")
MLPERF_TINY = ("kws_int8", "resnet_int8", "vww_int8", "ad01_int8")
OTHERS = """cases/applications/log_mel.tflite cases/quantizers/dynamic.onnx
    models/converted/transformer_float.onnx models/converted/unet_float.tflite
    models/public/trained_lstm_int8.tflite""".split()


def by_yardstick(bundle, cpu, folder):
    (sample,) = seeded_inputs(bundle.inputs, 1)
    sample.tofile(folder / "inputs.bin")
    yardstick = [sys.executable, "-B", shared("yardstick/measure.py")]
    return json.loads(run(*yardstick, bundle.path, cpu, folder / "inputs.bin"))


def assert_agrees(model, cpu, folder, within=0.02):
    hardware = {} if cpu in CHIPS else {"flash_wait_states": 0}
    bundle = tk.compile(model, CHIPS.get(cpu, cpu), hardware=hardware)
    ours, theirs = measure(bundle), by_yardstick(bundle, cpu, folder)
    for figure in ("cycles", "ram", "flash"):
        assert getattr(ours, figure) == pytest.approx(theirs[figure], rel=within), figure
    assert len(ours.layers) == len(bundle.manifest["layers"])
    assert min(ours.layers) > 0


@pytest.mark.parametrize("cpu", some(CORES, every=2))
def test_an_integer_network(tmp_path, cpu):
    assert_agrees(NETWORKS["inverted_residuals"]().save(tmp_path / "m.tflite"), cpu, tmp_path)


@pytest.mark.parametrize(
    ("model", "cpu"),
    with_sweep(
        [("kws_int8", cpu) for cpu in ("stm32u575", "stm32h7a3", "cortex-m55")],
        product(MLPERF_TINY, [*CHIPS, *CORES]),
    ),
)
def test_mlperf_tiny(tmp_path, model, cpu):
    assert_agrees(shared(f"models/mlperf-tiny/{model}.tflite"), cpu, tmp_path)


@pytest.mark.parametrize(("model", "cpu"), some(product(OTHERS, [*CHIPS, "cortex-m55"]), every=5))
def test_other_models(tmp_path, model, cpu):
    assert_agrees(shared(model), cpu, tmp_path, within=0.04)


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
