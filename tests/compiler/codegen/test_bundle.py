"""The bundle as a firmware engineer meets it."""

import os

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import DIGITS, STRICT, kiln, run
from tests.support import integer_layers as layers
from tests.support.harness import ARM_GCC
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import TfliteModel, reference


def test_two_bundles_link_into_one_cpp_program(network, tmp_path):
    bundles = [tk.compile(DIGITS, name="one"), tk.compile(network, name="two")]
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        #include "one.h"
        #include "two.h"
        static one_arena_t a;
        static two_arena_t b;
        static_assert(sizeof a == ONE_ARENA_BYTES && alignof(two_arena_t) == 16, "");
        int main() {
            const int shape[] = TWO_INPUT0_SHAPE;
            one_init(&a);
            two_init(&b);
            for (int i = 0; i < ONE_INPUT0_COUNT; i++) one_input0(&a)[i] = i;
            if (one_run(&a) || two_run(&b)) return 1;
            for (int i = 0; i < ONE_OUTPUT0_BYTES; i++) std::printf("%d ", one_output0(&a)[i]);
            std::printf("%d %d %g", shape[2], TWO_INPUT0_ZERO_POINT, TWO_INPUT0_SCALE);
        }""")
    run("gcc", *STRICT, "-c", *(s for bundle in bundles for s in bundle.sources), cwd=tmp_path)
    includes = [f"-I{bundle.path}" for bundle in bundles]
    run("g++", *STRICT[1:], *includes, "main.cpp", *tmp_path.glob("*.o"), cwd=tmp_path)
    (expected,) = reference(DIGITS, [np.arange(64, dtype=np.int8).reshape(1, 1, 8, 8, 1)])
    printed = run("./a.out", cwd=tmp_path).decode().split()
    assert printed == [*map(str, expected.flat), "7", "-5", "0.02"]


def test_symbols_sections_and_library_needs(network, tmp_path):
    bundle = tk.compile(network, "cortex-m4", name="net")
    run(*ARM_GCC, "-O2", "-r", "-nostdlib", *bundle.sources, "-o", "net.o", cwd=tmp_path)
    symbols = run("arm-none-eabi-nm", "--format=sysv", "net.o", cwd=tmp_path).decode()
    rows = [
        [cell.strip() for cell in line.split("|")] for line in symbols.splitlines() if "|" in line
    ]
    assert {row[0] for row in rows if not row[0].startswith("net_")} <= {"memcpy", "memset"}
    assert not [row for row in rows if row[2] in "bBdDC"], "the bundle keeps RAM of its own"
    placed = {row[0]: (row[6], int(row[1], 16) % 16) for row in rows if row[1]}
    for parameter in bundle.manifest["parameters"]:
        assert placed[parameter["symbol"]] == (".rodata.net_params", 0)


@pytest.mark.parametrize(("used", "call"), [(False, "0"), (True, "!m_param(0, 0)")])
def test_the_linker_drops_the_lookup_when_unused(tmp_path, used, call):
    bundle = tk.compile(DIGITS, name="m")
    source = f'#include "m.h"\nm_arena_t a;\nint main(void) {{ return m_run(&a) + {call}; }}\n'
    (tmp_path / "main.c").write_text(source)
    flags = ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", f"-I{bundle.path}"]
    run("gcc", *flags, "main.c", *bundle.sources, cwd=tmp_path)
    assert (b" m_param\n" in run("nm", "a.out", cwd=tmp_path)) == used


def test_equal_arrays_are_stored_once(tmp_path):
    weights = np.arange(16, dtype=np.float32).reshape(4, 4)
    graph = "(float[1,4] x) => (float[1,4] y) { t = MatMul(x, a) y = MatMul(t, b) }"
    bundle = tk.compile(onnx_model(tmp_path / "m.onnx", graph, a=weights, b=weights.copy()))
    assert [(p["id"], p["bytes"]) for p in bundle.manifest["parameters"]] == [(0, 64)]


def test_the_same_inputs_give_the_same_bytes(network, tmp_path):
    for seed in "12":
        own = {"TENSORKILN_CACHE": str(tmp_path / f"cache{seed}"), "PYTHONHASHSEED": seed}
        kiln("compile", network, "--cpu", "cortex-m4", "-o", tmp_path / seed, env=os.environ | own)
    assert tk.Bundle.open(tmp_path / "1").files() == tk.Bundle.open(tmp_path / "2").files()


def test_the_wrong_core_is_a_compile_error(network):
    source = tk.compile(network, "cortex-m4").sources[0]
    with pytest.raises(AssertionError, match="needs a little-endian Arm core"):
        run(*ARM_GCC, "-mbig-endian", "-fsyntax-only", source)


def test_layers_are_named_and_names_stay_text(tmp_path):
    model, nasty = TfliteModel(), 'a */ "b" ??/ \\\né'
    result = layers.softmax(model, model.input((1, 4), np.int8, 0.1, name=nasty))
    model.graph.tensors[result].name = f"scores {nasty}"
    path = model.save(tmp_path / "2 näme.tflite")
    bundle = tk.compile(path)
    assert bundle.name == "model_2_name"
    assert "#0 SOFTMAX 'scores a _/" in bundle.sources[0].read_text()
    run("gcc", *STRICT, "-fsyntax-only", *bundle.sources)
    with tk.deploy(path, "host") as device:
        assert device.inputs[0].name == nasty
