"""Under flags for fast math, the C gives the same bits or does not build."""

import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.meter.rig import RIGS
from tests.support import DIGITS, STRICT
from tests.support.harness import clang, codes, run_bundle
from tests.support.onnx_models import onnx_model
from tests.support.optional import with_sweep
from tests.support.tflite_models import reference

FAST = [
    "-Ofast",
    "-O0 -ffast-math",
    "-O2 -ffinite-math-only",
    "-O2 -funsafe-math-optimizations",
    "-O2 -ffast-math -fno-finite-math-only",
    "-Os -freciprocal-math",
    "-O2 -fassociative-math -fno-signed-zeros -fno-trapping-math",
]
STEP = np.float32(0.21)
# Halfway between two codes, where a reciprocal rounds the other way.
X = np.array([np.nan, np.inf, -np.inf, -0.0, *(np.arange(60, dtype="f4") + 0.5) * STEP], "f4")


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    graph = """(float[64] x) => (float[64] filled, bool[64] endless, float[64] whole,
            int8[64] code, float[64] power, double[64] wide) {
        missing = IsNaN(x) endless = IsInf(x) filled = Where(missing, step, x)
        lifted = Add(filled, large) whole = Sub(lifted, large)
        tame = Where(endless, step, filled) code = QuantizeLinear(tame, step, zero)
        power = Exp(filled) long = Cast<to=11>(tame) wide = Mul(long, third) }"""
    constants = {"step": STEP, "large": np.float32(3 << 22), "third": np.float64(1 / 3)}
    path = tmp_path_factory.mktemp("fragile") / "m.onnx"
    return onnx_model(path, graph, zero=np.int8(0), **constants)


def built(bundle, compiler, flags):
    command = [*compiler, *STRICT, *flags.split(), "-c", bundle.sources[0], "-o", "/dev/null"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("cpu", "flags"),
    with_sweep(
        [("cortex-m4", FAST[0]), *(("generic", each) for each in FAST)],
        [("cortex-m0plus", FAST[0]), ("cortex-m55", FAST[0]), ("rv32imc", FAST[0])],
    ),
)
def test_gcc_gives_the_right_answers(fragile, cpu, flags):
    bundle = tk.compile(fragile, cpu, name="m")
    flags = [*flags.split(), "-fsingle-precision-constant"]
    outputs = [each[0] for each in run_bundle(bundle, [X[None]], flags=flags)]
    filled = np.where(np.isnan(X), STEP, X)
    tame = np.where(np.isinf(X), STEP, filled)
    exact = filled, np.isinf(X), np.rint(filled), np.rint(tame / STEP)
    for got, wanted in zip(outputs, exact, strict=False):
        np.testing.assert_array_equal(got, wanted)
    np.testing.assert_allclose(outputs[4], np.exp(filled.astype("f8")), rtol=5e-7)
    np.testing.assert_array_equal(outputs[5], tame.astype("f8") * (1 / 3))


@pytest.mark.parametrize("cpu", ["generic", "cortex-m4"])
def test_clang_stops_and_names_the_cure(fragile, cpu):
    bundle = tk.compile(fragile, cpu, name="m")
    for flags in [*FAST, "-O1 -fno-honor-nans", "-O2 -fno-honor-infinities"]:
        assert "-fno-fast-math as the last flag" in built(bundle, clang(cpu), flags).stderr, flags
    for flags in ("-Ofast -fno-fast-math -w", "-O0 -pedantic", "-O2 -fno-math-errno"):
        assert (done := built(bundle, clang(cpu), flags)).returncode == 0, done.stderr


@pytest.mark.parametrize("compiler", [RIGS["generic"].compiler, ["clang"]], ids=["gcc", "clang"])
def test_an_integer_model_takes_any_flag(compiler):
    bundle = tk.compile(DIGITS, name="m")
    inputs = codes(bundle.inputs)
    (got,) = run_bundle(bundle, inputs, compiler, ["-Ofast"])
    np.testing.assert_array_equal(got, *reference(DIGITS, inputs))
