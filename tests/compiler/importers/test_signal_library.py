"""TensorFlow Lite Micro's Signal operators against its wheel, over runs that carry their state."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import tensorkiln as tk
from tensorkiln.errors import UnsupportedError
from tensorkiln.samples import seeded_inputs
from tensorkiln.tensors import TensorSpec
from tests.support import shared
from tests.support.harness import FAMILIES, assert_bit_exact, run_bundle
from tests.support.optional import SWEEP, with_sweep
from tests.support.tflite_models import TfliteModel, reference

I16, I32, U32, U64, F32 = np.int16, np.int32, np.uint32, np.uint64, np.float32
TYPE_CODES = {F32: 0, I32: 2, I16: 7}
RUNS = 12


class Bench:
    """Many operators side by side in one model, each with inputs of its own."""

    def __init__(self, path):
        self.path, self.model, self.random = path, TfliteModel(), np.random.default_rng(0)
        self.inputs, self.outputs = [], []

    def given(self, values):
        self.inputs.append(values)
        return self.model.input(values.shape[1:], values.dtype)

    def noise(self, dtype, *shape):
        """Each run is fainter than the one before, and the second has only the type's ends."""
        if dtype == F32:
            return self.given(self.random.normal(size=(RUNS, *shape)).astype(F32))
        limits = np.iinfo(dtype)
        values = self.random.integers(limits.min, limits.max, (RUNS, *shape), dtype, endpoint=True)
        values[1] = self.random.choice(np.array([limits.min, limits.max], dtype), shape)
        for run in range(2, RUNS):
            values[run] >>= (run - 2) * limits.bits // (RUNS - 2)
        return self.given(values)

    def add(self, kind, inputs, *results, **settings):
        model = self.model
        inputs = [x if isinstance(x, int) else model.constant(x) for x in inputs]
        outputs = [model.tensor(shape, dtype) for dtype, shape in results]
        model.operator(f"Signal{kind}", inputs, outputs)
        model.graph.operators[-1].customOptions = list(flexbuffers.Dumps(settings))
        self.outputs += outputs

    def save(self):
        return self.model.save(self.path, *self.outputs)

    def check(self):
        """A sweep adds the sanitizers and the cores, on which floats may round otherwise."""
        path, has_floats = self.save(), any(each.dtype == F32 for each in self.inputs)
        if SWEEP:
            assert_bit_exact(path, self.inputs, ["generic"] if has_floats else FAMILIES)
        results = run_bundle(tk.compile(path, name="m"), self.inputs, flags=["-O0"])
        for got, expected in zip(results, reference(path, self.inputs), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
            assert expected.any()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "m.tflite")


@pytest.mark.parametrize("dtype", [I16, I32, F32])
def test_transforms(bench, dtype):
    """240 has a stage of every radix. Floats too are alike to the bit, without fused products."""
    for length in with_sweep([240], [4, 6, 10, 16, 18, 50, 240, 400, 512]):
        settings, bins = {"T": TYPE_CODES[dtype], "fft_length": length}, (2, length + 2)
        samples = bench.noise(dtype, 2, length - length // 7)
        bench.add("Rfft", [samples], (dtype, bins), **settings)
        bench.add("Irfft", [bench.noise(dtype, *bins)], (dtype, (2, length)), **settings)
    bench.check()


def test_windows_scales_and_energies(bench):
    for shift in (0, 12):
        weights = bench.random.integers(-5000, 5000, 7, I16)
        bench.add("Window", [bench.noise(I16, 2, 3, 7), weights], (I16, (2, 3, 7)), shift=shift)
    wrapping = [[-32768, -9, 3], [5, -32768, 70], [5, 9, -32768], [0, 0, 0], [-1, 0, 0], [-4, 3, 0]]
    for source in (bench.noise(I16, 3), bench.given(np.array(wrapping * 2, I16))):
        bench.add("FftAutoScale", [source], (I16, [3]), (I32, ()))
    for start, stop in ((0, 9), (2, 7)):
        bench.add("Energy", [bench.noise(I16, 18)], (U32, [9]), start_index=start, end_index=stop)
    bench.check()


def test_filter_banks_and_their_roots(bench):
    for least in (0, -4096):
        weights = bench.random.integers(least, 4097, (2, 20), I16)
        runs = np.array([[0, 2, 4, 9, 9], [0, 4, 8, 14, 14], [4, 4, 6, 0, 6]], I16)
        bench.add("FilterBank", [bench.noise(U32, 15), *weights, *runs], (U64, [4]), num_channels=4)
    roots = [
        0,
        1,
        2,
        255,
        2**16 - 1,
        2**16,
        2**31,
        2**32 - 1,
        *bench.random.integers(2**32, size=4),
    ]
    edges = [[max(r * r + more, 0) for more in (-1, 0, r, r + 1, 2 * r)] for r in map(int, roots)]
    shifts = bench.given(np.arange(RUNS, dtype=I32) % 3)
    bench.add("FilterBankSquareRoot", [bench.noise(U64, 500), shifts], (U32, [500]))
    bench.add("FilterBankSquareRoot", [bench.given(U64(edges)), np.array(0, I32)], (U32, [5]))
    bench.check()


def test_noise_gains_and_logarithms(bench):
    for clamping, bits in ((False, 10), (True, 0)):
        bench.add(
            "FilterBankSpectralSubtraction",
            [bench.noise(U32, 9)],
            *[(U32, [9])] * 2,
            alternate_one_minus_smoothing=9000,
            alternate_smoothing=7384,
            clamping=clamping,
            min_signal_remaining=819,
            num_channels=9,
            one_minus_smoothing=15975,
            smoothing=409,
            smoothing_bits=bits,
            spectral_subtraction_bits=14,
        )
    for shift in (6, 20):
        gains = bench.random.integers(-(2**15), 2**15, 125, I16)
        inputs = [bench.noise(U32, 300), bench.noise(U32, 300), gains]
        bench.add("PCAN", inputs, (U32, [300]), snr_shift=shift)
    for bits, scale in ((3, 64), (0, 1600), (0, 65536)):
        settings = {"input_correction_bits": bits, "output_scale": scale}
        bench.add("FilterBankLog", [bench.noise(U32, 2000)], (I16, [2000]), **settings)
    bench.check()


def test_delays_and_framers(bench):
    for length in (0, 3, 11):
        bench.add("Delay", [bench.noise(I16, 2, 5)], (I16, (2, 5)), delay_length=length)
    for size, step, frames, prefill in [
        (7, 3, 1, True),
        (7, 3, 1, False),
        (8, 2, 2, False),
        (5, 2, 3, True),
        (2, 3, 2, False),
    ]:
        source, results = bench.noise(I16, 2, step * frames), [(I16, (2, frames, size)), (bool, ())]
        bench.add("Framer", [source], *results, frame_size=size, frame_step=step, prefill=prefill)
    bench.check()


def test_stackers_and_overlapping_sums(bench):
    for left, right, step in ((0, 0, 1), (2, 0, 1), (0, 2, 1), (1, 2, 2), (2, 1, 4)):
        bench.add(
            "Stacker",
            [bench.noise(I16, 3)],
            (I16, [3 * (left + right + 1)]),
            (bool, ()),
            num_channels=3,
            stacker_left_context=left,
            stacker_right_context=right,
            stacker_step=step,
        )
    for dtype, frames, step in ((I16, 3, 2), (I16, 1, 5), (I16, 2, 7), (F32, 4, 3)):
        source, result = bench.noise(dtype, 2, frames, 7), (dtype, (2, frames * step))
        bench.add("OverlapAdd", [source], result, T=TYPE_CODES[dtype], frame_step=step)
    bench.check()


@pytest.mark.parametrize(
    ("kind", "dtype", "settings", "reason"),
    [
        ("Rfft", I16, {"fft_length": 14}, "no prime factor above 5"),
        ("Rfft", I16, {"fft_length": 4}, "longer than fft_length"),
        ("Rfft", I16, {}, "fft_length is missing"),
        ("Delay", F32, {"delay_length": 1}, "it takes int16, not float32"),
        ("Energy", I16, {"start_index": 0, "end_index": 5}, "end_index is 5, not from 1 to 4"),
        ("Framer", I16, {"frame_size": 4, "frame_step": 3}, "multiple of frame_step"),
    ],
)
def test_settings_that_mean_nothing_are_named(bench, kind, dtype, settings, reason):
    bench.add(kind, [bench.noise(dtype, 8)], (dtype, [8]), **settings)
    with pytest.raises(UnsupportedError, match=reason):
        tk.compile(bench.save())


def test_the_front_end_of_micro_speech():
    path, samples = (
        shared("models/refused/audio_preprocessor_int8.tflite"),
        TensorSpec("x", "int16", (1, 480)),
    )
    (features,) = assert_bit_exact(path, seeded_inputs([samples], RUNS), ["cortex-m4"])
    assert len(np.unique(features, axis=0)) == RUNS
