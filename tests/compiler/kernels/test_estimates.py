"""The estimates by which kernels are chosen, against the meter."""

import itertools

import pytest

import tensorkiln as tk
from tensorkiln.compiler.kernels.program import each_step
from tensorkiln.compiler.pipeline import plan_model
from tensorkiln.meter import measure
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options
from tests.support.networks import NETWORKS
from tests.support.optional import with_sweep

CORES = [
    "cortex-m0plus",
    "cortex-m3",
    "cortex-m4",
    "cortex-m33",
    "cortex-m7",
    "cortex-m55",
    "rv32imc",
]


@pytest.mark.parametrize(
    ("network", "cpu"),
    with_sweep([("odd_channels", cpu) for cpu in CORES], itertools.product(NETWORKS, CORES)),
)
def test_each_layer_that_matters(network, cpu, tmp_path):
    path = NETWORKS[network]().save(tmp_path / "m.tflite")
    file, measured = ModelFile.read(path), measure(tk.compile(path, cpu))
    steps = each_step(plan_model(file, Options.resolve(file, cpu)).program.units)
    part = "work" if cpu == "rv32imc" else "cycles"  # the meter counts its instructions alone
    estimates = [n * getattr(step.candidate.cost, part) for step, n in steps if not step.is_chore]
    for estimate, cycles in zip(estimates, measured.layers, strict=True):
        if cycles > 0.05 * measured.cycles:
            assert estimate == pytest.approx(cycles, rel=0.15)
    assert sum(estimates) == pytest.approx(measured.cycles, rel=0.15)
