"""Each core's kernels as C with intrinsics, also for compilers that have no GNU extensions."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import meter
from tensorkiln.meter.rig import RIGS
from tests.support import DIGITS, STRICT, run
from tests.support import integer_layers as layers
from tests.support.harness import FAMILIES, clang, codes, run_bundle, without_gnu
from tests.support.networks import NETWORKS, Network
from tests.support.optional import only_in_sweep, with_sweep
from tests.support.tflite_models import reference

BUILDS = "gcc", "clang without GNU", "clang", "gcc without GNU"


def assert_right(path, cpu, build, rig=None, **options):
    rig = rig or RIGS[cpu]
    abi = [flag for flag in rig.flags if flag.startswith("-mfloat-abi")]
    command = rig.compiler if build.startswith("gcc") else [*clang(cpu), *abi]
    command = without_gnu(command) if "GNU" in build else [*command, "-DM_NO_ASSEMBLY"]
    bundle = tk.compile(path, cpu, name="m", **options)
    inputs = codes(bundle.inputs)
    outputs = run_bundle(bundle, inputs, command, ["-O2"], rig)
    for got, wanted in zip(outputs, reference(path, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)  # exact, for integers


@pytest.mark.parametrize("build", with_sweep(BUILDS[:2], BUILDS))
@pytest.mark.parametrize("cpu", FAMILIES)
def test_every_kind_of_layer(network, cpu, build):
    assert_right(network, cpu, build)


@pytest.mark.parametrize("build", with_sweep(BUILDS[1:2], BUILDS))
@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
def test_pools_on_lanes(tmp_path, cpu, build):
    n = Network(1, 6, 6, 20)
    mean = layers.pool(n.model, n.input, "AVERAGE_POOL_2D", (3, 3), (2, 2))
    assert_right(n.model.save(tmp_path / "m.tflite", mean, n.max_pool(n.input, (2, 2))), cpu, build)


@pytest.mark.parametrize("build", with_sweep(BUILDS[1:2], BUILDS))
@pytest.mark.parametrize("cpu", with_sweep(["cortex-m55"], ["cortex-m4"]))
def test_soft_float(network, cpu, build):
    flags = ["-mthumb", f"-mcpu={cpu}", "-mfloat-abi=soft"]
    assert_right(network, cpu, build, replace(RIGS[cpu], flags=flags))


@pytest.mark.parametrize("options", [{"slice": 50_000}, {"updatable": True, "external_io": True}])
def test_the_options_for_products(network, options):
    assert_right(network, "cortex-m4", "clang without GNU", **options)


@only_in_sweep
@pytest.mark.parametrize("build", BUILDS[:2])
@pytest.mark.parametrize("cpu", FAMILIES[1:])
@pytest.mark.parametrize("name", NETWORKS)
def test_other_shapes(tmp_path, name, cpu, build):
    assert_right(NETWORKS[name]().save(tmp_path / "m.tflite"), cpu, build)


def test_it_takes_little_longer_than_assembly():
    bundle, rig = tk.compile(DIGITS, "cortex-m4", name="m"), RIGS["cortex-m4"]
    in_c = meter.measure(bundle, rig=replace(rig, flags=[*rig.flags, "-DM_NO_ASSEMBLY"]))
    assert 1 < in_c.cycles / meter.measure(bundle).cycles <= 1.6


PUNNING = """
#include "m.c"

static m_arena_t arena;
static void *volatile shared = arena.bytes;
M_LAYER void clear(float *value) { *value = 0; }

int main(void) {
    int32_t *const word = shared;
    float *const real = shared;
    *word = 1;
    BETWEEN(&arena);
    clear(real);
    BETWEEN(&arena);
    return *word;
}
"""


@pytest.mark.parametrize("compiler", [["gcc"], without_gnu(["gcc"])], ids=["GNU", "without GNU"])
def test_layers_that_share_memory_stay_apart(tmp_path, compiler):
    bundle = tk.compile(DIGITS, "generic", name="m")
    body = bundle.sources[0].read_text().partition("int m_run(")[2]
    assert (
        len(re.findall(r"M_FENCE\(arena\);\s+M_LAYER_HOOK", body)) == body.count("M_LAYER_HOOK") > 2
    )
    (source := tmp_path / "main.c").write_text(PUNNING)
    program = tmp_path / "main"
    build = [
        *compiler,
        *STRICT,
        "-O3",
        f"-I{bundle.path}",
        source,
        bundle.sources[1],
        "-lm",
        "-o",
        program,
    ]
    run(*build, "-DBETWEEN=M_FENCE")
    run(program)
    run(*build, "-DBETWEEN=(void)")  # which shows that this compiler does need the fence
    with pytest.raises(AssertionError):
        run(program)
