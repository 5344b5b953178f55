import os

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
from tests.support.tflite_models import TfliteModel

INT8 = [f"mlperf-tiny/{name}_int8.tflite" for name in ("kws", "resnet", "vww", "ad01")]
STREAMING = [
    *INT8[:3],
    "converted/cnn_qdq.onnx",
    "converted/mobilenet_v3_block_int8.tflite",
    "converted/unet_int8.tflite",
    "converted/unet_float.tflite",
    "public/okay_nabu_v2.tflite",
]
EVERY_MODEL = [
    f"{path.parent.name}/{path.name}"
    for path in sorted(ROOT.parent.glob("shared/models/*/*"))
    if path.parent.name != "refused"
]


def assert_agrees(kiln, name, samples):
    verdict = kiln.deploy(shared(f"models/{name}")).assert_agrees(samples=samples)
    assert verdict.outputs[0].distinct_answers > 1


@pytest.mark.parametrize(
    "name", [INT8[0], "public/micro_speech_quantized.tflite", "converted/tcn_float.onnx"]
)
def test_small_models(kiln, name):
    assert_agrees(kiln, name, 8)


@pytest.mark.kiln_skip("qemu-m0", reason="too large for it")
@pytest.mark.parametrize("name", ["mlperf-tiny/ad01_fp32.tflite"])
def test_larger_models(kiln, name):
    assert_agrees(kiln, name, 6)


@pytest.mark.parametrize("name", EVERY_MODEL or ["(none)"])
def test_every_model_on_the_cortex_m4(name):
    path = shared(f"models/{name}")
    with tk.deploy(path, "qemu-m4") as device:
        inputs = seeded_inputs(device.inputs, 30 if "nabu" in name else 4)
        verdict = verify(device, ModelFile.read(path), Batch(device.inputs, inputs, None))
    assert verdict.agrees, str(verdict)
    is_saturated = name.startswith("public/micro_kws_m_q")  # on such data; see test_onnx_quantized
    assert verdict.outputs[0].distinct_answers > 1 or is_saturated


@pytest.mark.parametrize("name", EVERY_MODEL if os.environ.get("KILN_SWEEP") else STREAMING)
def test_models_in_the_least_ram(name):
    path = shared(f"models/{name}")
    fast, small = tk.load(path), tk.load(path, optimize="ram")
    assert small.bundle.arena_bytes <= fast.bundle.arena_bytes
    inputs = seeded_inputs(fast.inputs, 4)
    np.testing.assert_equal(small(*inputs), fast(*inputs))


@pytest.mark.parametrize("name", INT8)
def test_every_inner_tensor_is_bit_exact(name, tmp_path):
    exposed = TfliteModel()
    exposed.model = schema.ModelT.InitFromPackedBuf(shared(f"models/{name}").read_bytes(), 0)
    exposed.graph = exposed.model.subgraphs[0]
    path = exposed.save(tmp_path / "m.tflite", *(op.outputs[0] for op in exposed.graph.operators))
    outputs = assert_bit_exact(path, seeded_inputs(tk.compile(path, name="m").inputs, 3))
    assert len(np.unique(outputs[0])) > 20
