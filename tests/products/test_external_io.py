"""Inputs and outputs in the caller's buffers."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support import integer_layers as layers
from tests.support.graphs import random_graph
from tests.support.harness import FAMILIES, codes
from tests.support.networks import Network
from tests.support.optional import with_sweep
from tests.support.tflite_models import reference

# The input ends where a core's memory protection, or else AddressSanitizer, forbids any access.
FENCED_INPUT = """
#include <stdlib.h>
enum { ROOM = 8192, PADDED = (M_INPUT0_BYTES + 3) / 4 * 4 };
/* QEMU's semihosting cannot reach a page that has a fence in it, so nothing else may lie there. */
static uint8_t room[2 * ROOM] __attribute__((aligned(ROOM), unused));
#define MPU(word) ((volatile uint32_t *)0xE000ED90)[word]

static const int8_t *fenced(const int8_t *input) {
#if defined(__thumb__)
    const uint32_t start = (uint32_t)room, end = start + ROOM;
    MPU(1) = 0;
    input = memcpy(room + ROOM - PADDED, input, M_INPUT0_BYTES);
#if __ARM_ARCH >= 8 /* where regions overlap, every access faults */
    MPU(2) = 0, MPU(3) = start | 7, MPU(4) = end | 1;
    MPU(2) = 1, MPU(3) = end | 7, MPU(4) = end | 1;
#else
    MPU(2) = 0, MPU(3) = start, MPU(4) = 6u << 24 | 12 << 1 | 1;
    MPU(2) = 1, MPU(3) = end, MPU(4) = 4 << 1 | 1;
#endif
    MPU(1) = 5;
    __asm__ volatile("dsb\\nisb" ::: "memory");
    return input;
#elif defined(__riscv)
    __asm__ volatile(".option arch, +zicsr\\ncsrw pmpaddr0, %0\\ncsrw pmpcfg0, %1"
                     :: "r"((uint32_t)(room + ROOM) >> 2 | 3), "r"(0x98));
    return memcpy(room + ROOM - PADDED, input, M_INPUT0_BYTES);
#else
    static int8_t *exact;
    if (!exact) exact = malloc(M_INPUT0_BYTES);
    return memcpy(exact, input, M_INPUT0_BYTES);
#endif
}
"""


def driver(bundle, run="m_run_io(arena, input, OUTPUTS)"):
    """The arena holds no input, and the outputs are only 4-byte aligned."""
    numbers = range(len(bundle.outputs))

    def each(text, between="\n"):
        return between.join(text.replace("#", str(number)) for number in numbers)

    return f"""{FENCED_INPUT}
#define OUTPUTS {each("out# + 4", ", ")}
int drive(m_arena_t *arena) {{
    static int8_t saved[M_INPUT0_BYTES];
    {each("static int8_t out#[M_OUTPUT#_BYTES + 5] __attribute__((aligned(16)));")}
    const int8_t *input = fenced(memcpy(saved, m_input0(arena), sizeof saved));
    memset(arena->bytes + M_STATE_BYTES, 0x33, M_ARENA_BYTES - M_STATE_BYTES);
    CHECK({run} == 0);
    CHECK(memcmp(input, saved, sizeof saved) == 0);
    {each("CHECK(!out#[3] && !out#[4 + M_OUTPUT#_BYTES]);")}
    {each("memcpy(m_output#(arena), out# + 4, M_OUTPUT#_BYTES);")}
    return 0;
}}"""


def checked(assert_driven, path, cpu, **options):
    bundle = tk.compile(path, cpu, name="m", external_io=True, **options)
    assert bundle.arena_bytes <= tk.compile(path, cpu, name="m", **options).arena_bytes
    inputs = codes(bundle.inputs)
    assert_driven(bundle, driver(bundle), inputs, reference(path, inputs))
    return bundle


@pytest.mark.parametrize("cpu", with_sweep(["cortex-m4"], FAMILIES))
def test_a_network(assert_driven, network, cpu):
    bundle = checked(assert_driven, network, cpu)
    assert "padded" not in bundle.manifest["layers"][0]["kernel"]


@pytest.mark.parametrize("cpu", with_sweep([], FAMILIES[1:]))
def test_the_fence_stops_a_read_past_the_end(assert_driven, network, cpu):
    bundle = tk.compile(network, cpu, name="m", external_io=True)
    inputs, too_far = codes(bundle.inputs), driver(bundle, "m_run_io(arena, input + 4, OUTPUTS)")
    with pytest.raises(tk.DeviceError):
        assert_driven(bundle, too_far, inputs, [])


@pytest.mark.parametrize("seed", with_sweep([], range(36)))
def test_random_graphs(assert_driven, tmp_path, seed):
    path = random_graph(np.random.default_rng(100 + seed), tmp_path / "m.tflite")
    checked(assert_driven, path, FAMILIES[seed % 6], optimize=("speed", "ram")[seed // 6 % 2])


def test_outputs_that_are_an_input_or_each_other(assert_driven, tmp_path):
    n = Network(1, 4, 4, 4)
    pooled = n.max_pool(n.input, (2, 2))
    views = layers.reshape(n.model, pooled, (1, 16)), layers.reshape(n.model, n.input, (1, 64))
    checked(assert_driven, n.model.save(tmp_path / "m.tflite", pooled, *views), "generic")


def test_in_steps(assert_driven, lstm):
    bundle = tk.compile(lstm, "rv32imc", name="m", external_io=True, slice=9000, updatable=True)
    finish = """
static int finish(m_arena_t *arena) {
    int status, steps = 1;
    while ((status = m_step(arena)) == M_MORE) steps++;
    return status || steps != M_STEP_COUNT || steps < 3;
}"""
    code = finish + driver(bundle, "(m_start_io(arena, input, OUTPUTS), finish(arena))")
    inputs = codes(bundle.inputs)
    assert_driven(bundle, code, inputs, reference(lstm, inputs))
