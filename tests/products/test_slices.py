"""A run in steps, each priced by the meter on inputs that the compiler has not seen."""

import re

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.errors import InputError
from tensorkiln.meter.steps import time_steps
from tests.support import DIGITS
from tests.support.graphs import random_graph
from tests.support.harness import FAMILIES, codes, noise
from tests.support.networks import NETWORKS
from tests.support.onnx_models import onnx_model
from tests.support.optional import with_sweep
from tests.support.tflite_models import TfliteModel, reference


def assert_within(path, cpu, limit, **options):
    bundle = tk.compile(path, cpu, name="m", slice=limit, **options)
    inputs, header = codes(bundle.inputs), bundle.files()["m.h"].decode()
    runs, statuses, outputs = time_steps(bundle, inputs)
    worst, count = (
        int(re.search(rf"M_{n} (\d+)", header)[1]) for n in ("WORST_STEP", "STEP_COUNT")
    )
    assert max(cycles for run in runs for _, cycles in run) <= worst <= limit
    assert ({len(run) for run in runs}, set(statuses)) == ({count}, {0})
    for got, wanted in zip(outputs, reference(path, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
    return count


def least(path, cpu, **options):
    with pytest.raises(InputError, match="cannot run in steps of 100 ") as refusal:
        tk.compile(path, cpu, name="m", slice=100, **options)
    return int(re.search(r"--slice (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize("cpu", with_sweep(["cortex-m4"], FAMILIES[1:]))
def test_the_least_limit_that_a_refusal_names_is_met(network, cpu):
    limit = least(network, cpu)
    assert assert_within(network, cpu, limit) > 3


@pytest.mark.parametrize("name", with_sweep([], NETWORKS))
def test_networks(tmp_path, name):
    cpu = FAMILIES[1:][list(NETWORKS).index(name) % 5]
    assert_within(NETWORKS[name]().save(tmp_path / "m.tflite"), cpu, 30000)


@pytest.mark.parametrize("seed", with_sweep([], range(15)))
def test_random_graphs(tmp_path, seed):
    path = random_graph(np.random.default_rng(200 + seed), tmp_path / "m.tflite")
    cpu, goal = FAMILIES[1 + seed % 5], ("speed", "ram")[seed % 2]
    assert_within(path, cpu, least(path, cpu, optimize=goal), optimize=goal)


@pytest.mark.parametrize("cpu", with_sweep([], ["cortex-m0plus", "cortex-m4", "cortex-m55"]))
def test_floats_and_operators_of_tvm(tmp_path, cpu):
    graph = """(float[8,40] x) => (float[8,31] y) {
        a = MatMul(x, w) b = Softmax(a) c = Tanh(a) d = Add(b, c) y = LayerNormalization(d, g) }"""
    path = onnx_model(tmp_path / "m.onnx", graph, w=noise(40, 31) / 9, g=noise(31))
    assert assert_within(path, cpu, 2 * least(path, cpu)) > 3


@pytest.mark.parametrize("threshold", with_sweep([], [0.1, 5]))
def test_a_way_that_the_compilers_inputs_never_took(tmp_path, threshold):
    m, random = TfliteModel(), np.random.default_rng(0)
    inputs = [m.input((200, 4), "float32"), m.input((200,), "float32"), m.constant(np.int32(50))]
    inputs += [m.constant(np.float32(value)) for value in (0.5, threshold)]
    m.operator("NON_MAX_SUPPRESSION_V4", inputs, [m.tensor((50,), "int32"), m.tensor((), "int32")])
    path = m.save(tmp_path / "m.tflite")
    given = [np.float32(random.random((1, 200, 4))), np.float32(6 + random.random((1, 200)))]
    (run,), _, outputs = time_steps(tk.compile(path, "cortex-m0plus", slice=45000), given)
    assert max(cycles for _, cycles in run) <= 45000 < sum(cycles for _, cycles in run)
    np.testing.assert_equal(outputs, reference(path, given))


def test_an_abandoned_run_leaves_the_state_as_it_was(assert_driven, lstm):
    bundle = tk.compile(lstm, "rv32imc", name="m", external_io=True, slice=9000, updatable=True)
    driver = """
int drive(m_arena_t *arena) {
    int8_t input[M_INPUT0_BYTES];
    memcpy(input, m_input0(arena), sizeof input);
    CHECK(m_step(arena) == M_ERROR_NOT_STARTED);
    for (int steps = 1; steps < M_STEP_COUNT; steps++) {
        memset(m_input0(arena), steps, sizeof input);
        m_start(arena);
        for (int step = 0; step < steps; step++) CHECK(m_step(arena) == M_MORE);
    }
    memcpy(m_input0(arena), input, sizeof input);
    return m_run(arena);
}"""
    inputs = codes(bundle.inputs)
    assert_driven(bundle, driver, inputs, reference(lstm, inputs))


def test_generic_is_refused():
    with pytest.raises(InputError, match="--slice counts the cycles of a known core"):
        tk.compile(DIGITS, "generic", slice=100000)
