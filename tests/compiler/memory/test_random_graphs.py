"""Every plan gives the bytes that no sharing at all gives, in an arena of exactly its size."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tensorkiln as tk
from tensorkiln.compiler.codegen import emit_bundle
from tensorkiln.compiler.importers import import_model
from tensorkiln.compiler.kernels import catalog_for, select_kernels
from tensorkiln.compiler.memory import Plan
from tensorkiln.compiler.memory.timeline import timeline
from tensorkiln.compiler.passes import optimize
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options
from tensorkiln.support.arithmetic import round_up
from tensorkiln.support.folders import write_folder
from tests.support.choices import pick
from tests.support.graphs import random_graph
from tests.support.harness import FAMILIES, codes, run_bundle
from tests.support.optional import SWEEP
from tests.support.tflite_models import reference


def unshared(path, folder):
    """In the file's order, with bytes of its own for every buffer."""
    model = ModelFile.read(path)
    options = Options.resolve(model, "generic", name="m")
    program = select_kernels(optimize(import_model(model, options), options), catalog_for(options))
    times = timeline(program)
    starts = itertools.accumulate((round_up(b.nbytes, 16) for b in times.live_ranges), initial=0)
    plan = Plan(program, times, dict(zip(times.live_ranges, starts, strict=False)))
    write_folder(folder, emit_bundle(plan, options, {"id": "unshared", "model_id": model.id}))
    return tk.Bundle.open(folder)


@pytest.mark.parametrize("cpu", FAMILIES)
@settings(max_examples=settings().max_examples // (2 if SWEEP else 8))
@example(seed=942)  # on Helium, the lowest peak does not give the smallest arena
@given(seed=st.integers(0, 2**32 - 1))
def test_every_plan_gives_the_same_bytes(tmp_path_factory, cpu, seed):
    folder = tmp_path_factory.mktemp("graph")
    random = np.random.default_rng(
        [FAMILIES.index(cpu), np.random.default_rng(seed).integers(2**32)]
    )
    path = random_graph(random, folder / "m.tflite")
    fast, small = (tk.compile(path, cpu, name="m", optimize=goal) for goal in ("speed", "ram"))
    assert small.manifest["arena_lower_bound"] <= small.arena_bytes <= fast.arena_bytes
    limit = int(random.integers(small.arena_bytes, fast.arena_bytes + 1))
    limited = tk.compile(path, cpu, name="m", ram_limit=limit)
    assert limited.arena_bytes <= limit

    inputs = codes(fast.inputs)
    expected = reference(path, inputs)
    bundles = [small, pick(random, fast, limited)]
    if cpu == "generic":
        bundles = [unshared(path, folder / "unshared"), fast, small, limited]
    for bundle in bundles:
        for got, wanted in zip(run_bundle(bundle, inputs), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
