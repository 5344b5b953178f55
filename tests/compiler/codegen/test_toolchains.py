"""Each core's kernels give the same results however they are built."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.meter.rig import RIGS
from tests.support.harness import FAMILIES, clang, codes, run_bundle
from tests.support.optional import some
from tests.support.tflite_models import reference

LEVELS = "-O0", "-O1", "-Os", "-O2", "-O3 -flto"


def assert_right(network, compiled_for, compiler=None, flags=None, rig=None):
    bundle = tk.compile(network, compiled_for, name="m")
    inputs = codes(bundle.inputs)
    outputs = run_bundle(bundle, inputs, compiler, flags, rig)
    for got, wanted in zip(outputs, reference(network, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)  # exact, for integers
    return bundle


@pytest.mark.parametrize(
    ("cpu", "compiler", "flags"),
    some(itertools.product(FAMILIES, ["gcc", "clang"], LEVELS), every=3),
)
def test_each_compiler_and_level(network, cpu, compiler, flags):
    command = RIGS[cpu].compiler if compiler == "gcc" else clang(cpu)
    if compiler == "clang":  # GNU ld cannot read clang's bitcode
        flags = flags.removesuffix(" -flto")
    assert_right(network, cpu, [*command, *["-pedantic"] * (cpu == "generic")], flags.split())


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("cpu", FAMILIES[1:])
def test_a_frame_pointer_and_r9_reserved(network, cpu, compiler):
    command = RIGS[cpu].compiler if compiler == "gcc" else clang(cpu)
    flags = ["-O2", "-fno-omit-frame-pointer", *["-ffixed-r9"] * cpu.startswith("cortex")]
    bundle = assert_right(network, cpu, command, flags)
    assert not re.search(r"\br9\b", bundle.sources[0].read_text())


@pytest.mark.parametrize("cpu", ["cortex-m7", "cortex-m33"])
def test_the_other_cores_with_the_dsp_extension(network, cpu):
    assert "smlad" in assert_right(network, cpu).sources[0].read_text()


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
def test_soft_float(network, cpu):
    flags = ["-mthumb", f"-mcpu={cpu}", "-mfloat-abi=soft"]
    assert_right(network, cpu, rig=replace(RIGS[cpu], flags=flags))


@pytest.mark.parametrize(
    ("compiled_for", "cpu"),
    [
        ("cortex-m0plus", "generic"),
        ("cortex-m3", "generic"),
        ("rv32imc", "generic"),
        ("cortex-m0plus", "cortex-m4"),
        ("cortex-m3", "cortex-m0plus"),
        ("cortex-m55", "cortex-m4"),
    ],
)
def test_a_bundle_on_another_core(network, compiled_for, cpu):
    assert_right(network, compiled_for, rig=RIGS[cpu])
