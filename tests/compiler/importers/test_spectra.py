"""tf.signal and torch.stft inside a model, against LiteRT, ONNX Runtime and NumPy."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import UnsupportedError
from tensorkiln.samples import seeded_inputs
from tensorkiln.verify.comparison import Comparison
from tests.support.harness import noise, run_bundle
from tests.support.onnx_models import onnx_model
from tests.support.operator_cases import ints
from tests.support.optional import SWEEP, with_sweep
from tests.support.tflite_models import TfliteModel, reference

F32, C64 = np.float32, np.complex64
FLAGS = None if SWEEP else ["-O0"]  # the sanitizers take most of a test's time


def assert_agrees(path, cpu="generic"):
    """To `kiln verify`'s float rounding, since a faint bin has the error of the loud ones."""
    bundle = tk.compile(path, cpu, name="m")
    inputs = seeded_inputs(bundle.inputs, 3)
    results = run_bundle(bundle, inputs, flags=FLAGS)
    for got, wanted in zip(results, reference(path, inputs), strict=True):
        assert got.shape == wanted.shape
        comparison = Comparison.of("output", got, wanted)
        assert (comparison.first_difference, comparison.distinct_answers) == (None, 3)
    return bundle


def mel_matrix(filters, bins):
    edges = np.geomspace(1, bins - 1, filters + 2)
    return F32([np.interp(range(bins), edges[i : i + 3], [0, 1, 0]) for i in range(filters)])


class Chain(TfliteModel):
    def then(self, kind, inputs, shape, dtype=F32, options=None, **fields):
        inputs = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        return self.operator(kind, inputs, self.tensor(shape, dtype), options, **fields)

    def reshaped(self, x, *shape, dtype=F32):
        return self.then("RESHAPE", [x, ints(shape)], shape, dtype)


@pytest.mark.parametrize(
    ("batch", "dtype", "cpu"), [(1, np.int16, "cortex-m4"), (3, F32, "generic")]
)
def test_tf_signals_log_mel_holds_one_frame_at_a_time(tmp_path, batch, dtype, cpu):
    m, places = Chain(), ints(2 * np.arange(49)[:, None] + np.arange(3))
    x = m.input((batch, 4000), dtype)
    if dtype != F32:
        x = m.then("CAST", [x], (batch, 4000))
        x = m.then("MUL", [x, F32([2**-15])], (batch, 4000))
    x = m.reshaped(x, batch, 100, 40)
    x = m.then("GATHER", [x, places], (batch, 49, 3, 40), F32, "GatherOptions", axis=1)
    x = m.then("MUL", [m.reshaped(x, batch, 49, 120), F32(np.hanning(120))], (batch, 49, 120))
    x = m.then("PAD", [x, ints([0, 0], [0, 0], [0, 8])], (batch, 49, 128))
    x = m.then("RFFT2D", [m.reshaped(x, batch, 49, 1, 128), ints(1, 128)], (batch, 49, 1, 65), C64)
    x = m.then("COMPLEX_ABS", [m.reshaped(x, batch * 49, 65, dtype=C64)], (batch * 49, 65))
    x = m.then("FULLY_CONNECTED", [x, mel_matrix(12, 65), np.full(12, F32(0.1))], (batch * 49, 12))
    m.then("LOG", [x], (batch * 49, 12))
    bundle = assert_agrees(m.save(tmp_path / "m.tflite"), cpu)
    ends = sum(spec.nbytes for spec in (*bundle.inputs, *bundle.outputs))
    assert bundle.manifest["arena_bytes"] - ends < batch * 4 * 128 * 3
    bank = next(layer for layer in bundle.manifest["layers"] if "FULLY" in layer["name"])
    assert bank["multiply_adds"] == batch * 49 * np.count_nonzero(mel_matrix(12, 65))


def test_complex_tensors_in_tflite(tmp_path):
    """The transform has two axes, of which one is cut off and one is filled up."""
    m = Chain()
    z = m.then("RFFT2D", [m.input((2, 5, 13), F32), ints(4, 16)], (2, 4, 9), C64)
    gains = m.then("CAST", [m.input([9], F32)], [9], C64)
    product = m.then("MUL", [m.then("MUL", [z, gains], (2, 4, 9), C64), z], (2, 4, 9), C64)
    turned = m.then("TRANSPOSE", [z, ints(0, 2, 1)], (2, 9, 4), C64)
    parts = [m.then(kind, [turned], (2, 9, 4)) for kind in ("REAL", "IMAG")]
    assert_agrees(m.save(tmp_path / "m.tflite", product, *parts))


def test_torchs_log_mel_holds_one_frame_at_a_time(tmp_path):
    graph = """(float[1,4000] x) => (float[1,12,51] y) {
        window = HannWindow(size) centred = Pad<mode="reflect">(x, margins)
        z = STFT(centred, step, window, size) t = Transpose<perm=[0,2,1,3]>(z)
        re = Gather<axis=-1>(t, zero) im = Gather<axis=3>(t, one)
        a = Mul(re, re) b = Pow(im, two) power = Add(a, b)
        mel = MatMul(bank, power) above = Add(mel, two) y = Log(above) }"""
    numbers = {"size": 100, "step": 80, "zero": 0, "one": 1, "two": F32(2)}
    numbers["margins"] = [0, 50, 0, 50]
    constants = {name: np.array(value) for name, value in numbers.items()}
    bundle = assert_agrees(
        onnx_model(tmp_path / "m.onnx", graph, bank=mel_matrix(12, 51), **constants)
    )
    assert bundle.manifest["arena_bytes"] - 4 * (4000 + 12 * 51) < 4 * 100 * 3
    assert sum(array["bytes"] for array in bundle.manifest["parameters"]) < 4 * 12 * 51


def test_a_mirrored_signal_that_is_needed_whole(tmp_path):
    graph = '(float[2,3,5] x) => (float[2,3,11] y) { y = Pad<mode="reflect">(x, margins) }'
    assert_agrees(onnx_model(tmp_path / "m.onnx", graph, margins=np.array([0, 0, 4, 0, 0, 2])))


def test_frames_that_are_given_and_go_there_and_back(tmp_path):
    graph = """(float[5,8,1] x) => (float[5,8,2] z, float[5,8,2] y) {
        z = DFT(x) soft = Mul(z, gains) y = DFT<inverse=1>(soft) }"""
    bundle = assert_agrees(onnx_model(tmp_path / "m.onnx", graph, gains=noise(8, 1)))
    assert sum("next_turn" in layer["function"] for layer in bundle.manifest["layers"]) == 1


@pytest.mark.parametrize("window", with_sweep(["Hamming"], ["Hamming", "Blackman"]))
def test_what_mixes_frames_stays_outside_the_loop(tmp_path, window):
    graph = f"""(float[2,90,1] x) => (float[2,8,9,2] z, float[2,8,3] y, float[2,8,9] w) {{
        window = {window}Window<periodic=0>(size) z = STFT(x, step, window)
        bank = MelWeightMatrix(bands, size, rate, low, high)
        a = ReduceL2<keepdims=0>(z, last) mel = MatMul(a, bank)
        mean = ReduceMean(mel, frames) y = Sub(mel, mean) w = Mul(a, by_frame) }}"""
    numbers = {"size": 16, "step": 10, "bands": 3, "rate": 8000, "last": [-1], "frames": [1]}
    numbers |= {"low": F32(100), "high": F32(3800), "by_frame": noise(8, 1)}
    constants = {name: np.array(value) for name, value in numbers.items()}
    assert_agrees(onnx_model(tmp_path / "m.onnx", graph, **constants))


@pytest.mark.parametrize("length", with_sweep([77], [*range(1, 33), 77, 97, 194, 1000]))
def test_every_kind_of_dft_at_awkward_lengths(tmp_path, length):
    graph = """(float[2,40,3,1] x, float[2,40,3,2] z) => (half, whole, forth, back, real) {
        half = DFT<onesided=1>(x, n, axis) whole = DFT(x, n, axis) forth = DFT(z, n, axis)
        back = DFT<inverse=1>(z, n, axis) real = DFT<inverse=1, onesided=1>(z, n, axis) }"""
    path = onnx_model(tmp_path / "m.onnx", graph, 20, n=np.array(length), axis=np.array(1))
    x, z = noise(2, 40, 3, 1), noise(2, 40, 3, 2)
    pairs, fft = z.view(C64), np.fft
    cases = (fft.rfft, x), (fft.fft, x), (fft.fft, pairs), (fft.ifft, pairs), (fft.irfft, pairs)
    results = run_bundle(tk.compile(path, name="m"), [x[None], z[None]], flags=FLAGS)
    for (got,), (transform, given) in zip(results, cases, strict=True):
        wanted = np.ascontiguousarray(transform(given, length, 1)).view(F32)
        np.testing.assert_allclose(got, wanted, atol=2e-6 * np.abs(wanted).max(), strict=True)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("HannWindow(n)", "must be constants"),
        ("STFT(x, n)", "must be constants"),
        ("STFT(x, nine, , nine)", "fit in the signal"),
        ("DFT<axis=2>(x)", "no signal on axis 2"),
    ],
)
def test_refusals_name_their_cause(tmp_path, node, reason):
    graph = f"(float[1,8,1] x, int64 n) => (y) {{ y = {node} }}"
    with pytest.raises(UnsupportedError, match=reason):
        tk.compile(onnx_model(tmp_path / "m.onnx", graph, nine=np.array(9)))
