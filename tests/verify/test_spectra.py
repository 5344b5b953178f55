"""The logarithm of a nearly empty bin is no fault of the device's, and hides none."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.batches import Batch
from tensorkiln.model_file import ModelFile
from tensorkiln.verify import reference, verify
from tests.support.onnx_models import onnx_model
from tests.support.optional import with_sweep
from tests.support.tflite_models import TfliteModel
from tests.support.verdicts import in_this_process

F32, LENGTH = np.float32, 256
WINDOW = np.hanning(LENGTH + 1)[:-1].astype(F32)
TONES = np.sin(np.outer([0.17, np.pi / 8, 1.3], np.arange(LENGTH)))[:, None].astype(F32)


@pytest.fixture(autouse=True)
def quick_references(monkeypatch):
    monkeypatch.setattr(reference, "run_tool", in_this_process)


def rfft(path, window=WINDOW, floor=1e-6, gain=1, is_quantized=False):
    m, bins = TfliteModel(), (1, LENGTH // 2 + 1)

    def apply(operator, *inputs, shape=bins, dtype=F32):
        return m.operator(operator, list(inputs), m.tensor(shape, dtype))

    frame = apply("MUL", m.input((1, LENGTH), F32), m.constant(window), shape=(1, LENGTH))
    spectrum = apply("RFFT2D", frame, m.constant(np.int32([1, LENGTH])), dtype=np.complex64)
    sizes = apply("ADD", apply("COMPLEX_ABS", spectrum), m.constant(F32([floor])))
    result = apply("MUL", apply("LOG", sizes), m.constant(F32([gain])))
    if is_quantized:
        result = m.operator("QUANTIZE", [result], m.tensor(bins, "int8", 0.08, 60))
    return m.save(path.with_suffix(".tflite"), result)


def log_power(path, transform, **constants):
    graph = f"""(float[1,{LENGTH}] x) => (float[?,?] y) {{ {transform}
        squares = Mul(pairs, pairs) power = ReduceSum<keepdims=0>(squares, last)
        lifted = Add(power, floor) logs = Log(lifted) y = Flatten(logs) }}"""
    constants |= {"last": np.array([-1]), "floor": F32(1e-12)}
    return onnx_model(path.with_suffix(".onnx"), graph, **constants)


def stft(path):
    transform = "column = Unsqueeze(x, last) pairs = STFT(column, hop, window)"
    return log_power(path, transform, hop=np.array(50), window=np.hanning(200).astype(F32))


def product(path):
    waves = WINDOW[:, None] * np.fft.rfft(np.eye(LENGTH))
    transform = "flat = MatMul(x, waves) pairs = Reshape(flat, shape)"
    return log_power(
        path, transform, waves=waves.astype("c8").view(F32), shape=np.array([1, -1, 2])
    )


def quantized(path):
    return rfft(path, is_quantized=True)


def verdict_of(path, running=None):
    device = tk.load(running or path)
    return verify(device, ModelFile.read(path), Batch(device.inputs, [TONES]))


@pytest.mark.parametrize("build", with_sweep([rfft, stft, quantized], [product]))
def test_a_pure_tone_agrees(tmp_path, build):
    verdict = verdict_of(build(tmp_path / "m"))
    assert verdict.agrees, str(verdict)
    assert "rounding of the spectrum" in str(verdict), "or this case tests nothing"


FAULTS = {
    "a rounded window": {"window": WINDOW.astype("f2").astype(F32)},
    "another floor": {"floor": 2e-6},
    "another gain": {"gain": 1.001},
    "a symmetric window": {"window": np.hanning(LENGTH).astype(F32)},
}


@pytest.mark.parametrize("fault", with_sweep(list(FAULTS)[:2], list(FAULTS)[2:]))
def test_a_slightly_wrong_device_differs(tmp_path, fault):
    assert not verdict_of(rfft(tmp_path / "m"), rfft(tmp_path / "wrong", **FAULTS[fault])).agrees
