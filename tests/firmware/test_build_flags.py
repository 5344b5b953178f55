"""A bundle's assembly under the flags and the compilers that firmware is built with."""

import re
import subprocess

import pytest

import tensorkiln as tk
from tensorkiln.meter.rig import RIGS
from tests.support import DIGITS, STRICT
from tests.support.harness import clang, codes, run_bundle, without_gnu
from tests.support.tflite_models import reference

CORES = ("cortex-m0plus", "cortex-m4", "cortex-m55", "rv32imc")
PROLOGUES = (
    "-fstack-protector-all -finstrument-functions -pg --coverage -fsanitize-coverage=trace-pc"
)
OF_ONE_COMPILER = {"gcc": "-fprofile-generate", "clang": "-fprofile-instr-generate"}


def compiled(bundle, *command):
    command = [*map(str, command), "-S", "-o", "-", bundle.sources[0]]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def leading_code(bundle, assembly):
    """What the compiler put between the label of each routine and its inline assembly."""
    names = re.findall(r"_ASSEMBLY void (\w+)\(", bundle.sources[0].read_text())
    pattern = rf"^(?:{'|'.join(names)}):(.*?)^\s*(?:[@#]APP|@ \d+ \")"
    heads = re.findall(pattern, assembly, re.M | re.S)
    assert len(heads) == len(names) > 0
    return re.findall(r"^\s+[a-z].*", "".join(heads), re.M)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("cpu", CORES)
def test_no_flag_gives_a_routine_a_prologue(tmp_path, monkeypatch, cpu, compiler):
    monkeypatch.chdir(tmp_path)  # for the notes of --coverage
    bundle = tk.compile(DIGITS, cpu, hardware={"flash_wait_states": 0})  # or M0+ takes plain C
    command = RIGS[cpu].compiler if compiler == "gcc" else clang(cpu)
    done = compiled(bundle, *command, *STRICT, *PROLOGUES.split(), OF_ONE_COMPILER[compiler])
    assert done.returncode == 0, done.stderr
    assert leading_code(bundle, done.stdout) == []


def test_a_compiler_without_gnu_extensions_is_told_what_it_gets():
    bundle, command = tk.compile(DIGITS, "cortex-m4"), without_gnu(clang("cortex-m4"))
    assert "lacks GNU assembly" in compiled(bundle, *command).stderr
    assert compiled(bundle, *command, "-DDIGITS_NO_ASSEMBLY").stderr == ""


def test_inference_with_a_canary_in_every_function():
    bundle = tk.compile(DIGITS, "cortex-m4")
    inputs = codes(bundle.inputs)
    (output,) = run_bundle(bundle, inputs, flags=["-O2", "-fstack-protector-all"])
    assert (output == reference(DIGITS, inputs)[0]).all()


@pytest.mark.parametrize("cpu", CORES)
def test_without_assembly_no_compiler_sees_any(cpu):
    bundle = tk.compile(DIGITS, cpu, name="m", slice=100_000)
    command = [*clang(cpu), *STRICT, "-fno-gnu-inline-asm", "-fsyntax-only"]
    assert "inline assembly is disabled" in compiled(bundle, *command).stderr
    done = compiled(bundle, *command, "-DM_NO_ASSEMBLY", "-Wno-unused-command-line-argument")
    assert done.returncode == 0, done.stderr
    assert "steps may take longer" in done.stderr
    assert "falls back" not in done.stderr


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(("abi", "notes"), [("soft", 1), ("hard", 0)])
def test_a_bundle_says_when_it_falls_back_to_c(compiler, abi, notes):
    command = RIGS["cortex-m55"].compiler if compiler == "gcc" else clang("cortex-m55")
    done = compiled(tk.compile(DIGITS, "cortex-m55"), *command, *STRICT, f"-mfloat-abi={abi}")
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^\S+:\d+: .* falls back to slow C", done.stderr, re.M)) == notes
