"""Published and exported models. Most are left to `scripts/sweep`."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tensorkiln as tk
from tensorkiln.batches import Batch
from tensorkiln.model_file import ModelFile
from tensorkiln.samples import seeded_inputs
from tensorkiln.verify import verify
from tests.support import ROOT, shared
from tests.support.harness import assert_bit_exact
from tests.support.optional import only_in_sweep, with_sweep
from tests.support.tflite_models import TfliteModel

INT8 = [f"mlperf-tiny/{name}_int8.tflite" for name in ("kws", "resnet", "vww", "ad01")]
STREAMING = [
    INT8[0],
    "converted/cnn_qdq.onnx",
    "converted/unet_float.tflite",
    "public/okay_nabu_v2.tflite",
]
USUAL = [
    INT8[2],
    "converted/accelerometer_int16.tflite",
    "converted/transformer_float.onnx",
    "converted/unet_int8.tflite",
    "public/okay_nabu_v2.tflite",
    "public/trained_lstm_int8.tflite",
]
EVERY_MODEL = [
    f"{path.parent.name}/{path.name}"
    for path in sorted(ROOT.parent.glob("shared/models/*/*"))
    if path.parent.name != "refused"
]
CASES = sorted(ROOT.parent.glob("shared/cases/[sq]*/*"))


@only_in_sweep
@pytest.mark.parametrize(
    "name", [INT8[0], "public/micro_speech_quantized.tflite", "converted/tcn_float.onnx"]
)
def test_small_models_on_every_board(kiln, name):
    verdict = kiln.deploy(shared(f"models/{name}")).assert_agrees(samples=8)
    assert verdict.outputs[0].distinct_answers > 1


@pytest.mark.parametrize("name", with_sweep(USUAL, EVERY_MODEL))
def test_every_model_on_the_cortex_m4(name):
    assert_agrees(shared(f"models/{name}"), name)


@only_in_sweep
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.name)
def test_every_quantizer_and_kind_of_network(path):
    assert_agrees(path, path.name)


def assert_agrees(path, name):
    with tk.deploy(path, "qemu-m4") as device:
        inputs = seeded_inputs(device.inputs, 30 if "nabu" in name else 4)
        verdict = verify(device, ModelFile.read(path), Batch(device.inputs, inputs, None))
    assert verdict.agrees, str(verdict)
    is_saturated = name.startswith("public/micro_kws_m_q")  # on such data; see test_onnx_quantized
    assert verdict.outputs[0].distinct_answers > 1 or is_saturated


@pytest.mark.parametrize("name", with_sweep(STREAMING, EVERY_MODEL))
def test_models_in_the_least_ram(name):
    path = shared(f"models/{name}")
    fast, small = tk.load(path), tk.load(path, optimize="ram")
    assert small.bundle.arena_bytes <= fast.bundle.arena_bytes
    inputs = seeded_inputs(fast.inputs, 4)
    np.testing.assert_equal(small(*inputs), fast(*inputs))


@pytest.mark.parametrize("name", with_sweep(INT8[:1], INT8))
def test_every_inner_tensor_is_bit_exact(name, tmp_path):
    exposed = TfliteModel()
    exposed.model = schema.ModelT.InitFromPackedBuf(shared(f"models/{name}").read_bytes(), 0)
    exposed.graph = exposed.model.subgraphs[0]
    path = exposed.save(tmp_path / "m.tflite", *(op.outputs[0] for op in exposed.graph.operators))
    outputs = assert_bit_exact(path, seeded_inputs(tk.compile(path, name="m").inputs, 3))
    assert len(np.unique(outputs[0])) > 20
