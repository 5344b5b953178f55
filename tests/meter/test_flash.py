"""Each rule for flash and for the bus, on a loop whose cost can be counted by hand."""

import pytest

import tensorkiln as tk
from tensorkiln.cpus import CPUS
from tensorkiln.meter import measure
from tests.support import DIGITS

TURNS = 200
# Each of 64 lines of a table in flash, once.
SWEEP = ";".join(f"ldr r2, [r1, #{8 * line}]" for line in range(64))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return tk.compile(DIGITS, "cortex-m4", name="m", output=tmp_path_factory.mktemp("flash"))


def each_turn(bundle, bodies, cpu="cortex-m4", **changes):
    """The work, the wait for code and the wait for data of each body. r0 is in RAM."""
    loops = [
        f"""M_LAYER_HOOK({layer}); __asm__ volatile(
            "mov r5, #{TURNS}; movw r1, #:lower16:table; movt r1, #:upper16:table;"
            ".balign 8; 1: mov r0, %0; {body}; subs r5, #1; bne 1b"
            : : "r"(arena) : "r0", "r1", "r2", "r3", "r5", "memory");"""
        for layer, body in enumerate(["", *bodies])
    ]
    bundle.sources[0].write_text(f"""#include "m.h"
        const _Alignas(32) int table[1024] = {{1}};
        void m_init(m_arena_t *arena) {{}}
        int m_run(m_arena_t *arena) {{ {"".join(loops)} M_LAYER_HOOK({len(loops)}); return 0; }}""")
    found = measure(bundle, cpu, hardware=CPUS[cpu].hardware.overridden(changes))
    empty, *rows = zip(found.work, found.code_waits, found.data_waits, strict=True)
    return [tuple(round((a - b) / TURNS) for a, b in zip(row, empty, strict=True)) for row in rows]


def test_loads_and_stores(bundle):
    work = {
        "ldr r2, [r0]; ldr r3, [r0, #4]": 3,
        "ldr r2, [r0], #4; ldr r3, [r0], #4": 3,
        "ldr r2, [r1]; ldr r3, [r0]": 4,
        "ldr r2, [r0]; ldr r3, [r1]": 4,
        "ldr r2, [r0, #2]": 3,
        "ldr r2, [r0, #1]": 4,
        "ldrh r2, [r0, #1]": 3,
        "ldrh r2, [r0, #2]": 2,
        "str r2, [r0, #3]": 3,
    }
    assert each_turn(bundle, work) == [(cycles, 0, 0) for cycles in work.values()]


@pytest.mark.parametrize(("cache", "wait"), [(504, 64 * 5), (512, 2), (None, 2), (0, 64 * 5)])
def test_a_table_that_fits_the_cache_is_read_once(bundle, cache, wait):
    ((_, _, data),) = each_turn(bundle, [SWEEP], data_cache_bytes=cache)
    assert data == wait


@pytest.mark.parametrize(("prefetch", "wait"), [(True, 6 - 2), (False, 5)])
def test_a_loop_that_overflows_the_cache_misses_on_every_line(bundle, prefetch, wait):
    bodies = [f".rept {2 * lines}; add.w r2, r2, r3; .endr" for lines in (100, 200, 300)]
    fits, overflows, longer = (code for _, code, _ in each_turn(bundle, bodies, prefetch=prefetch))
    assert fits < 5
    assert longer - overflows == 100 * wait


def test_a_set_with_a_line_too_many_misses_on_all_of_them(bundle):
    """With four ways of 256 bytes, words that lie 256 bytes apart share a set."""
    bodies = [";".join(f"ldr r2, [r1, #{256 * n}]" for n in range(lines)) for lines in (4, 5)]
    waits = [data for *_, data in each_turn(bundle, bodies, "cortex-m7", data_cache_bytes=1024)]
    assert waits == [0, 5 * 12]


@pytest.mark.parametrize(
    ("step", "prefetch", "wait"), [(16, True, 2), (32, True, 5), (16, False, 5)]
)
def test_the_stm32u575_reads_ahead_of_a_miss(bundle, step, prefetch, wait):
    bodies = [
        f"movs r3, #{lines}; 2: ldr r2, [r1], #{step}; subs r3, #1; bne 2b; sub r1, #{lines * step}"
        for lines in (64, 128)
    ]
    short, long = each_turn(bundle, bodies, "cortex-m33", cache_bytes=256, prefetch=prefetch)
    assert long[2] - short[2] == pytest.approx(64 * wait, rel=0.2)


def test_a_cortex_m7_mispredicts_each_exit_of_a_loop(bundle):
    bodies = [f"movs r3, #{turns}; 2: subs r3, #1; bne 2b" for turns in (10, 20)]
    (ten, *_), (twenty, *_) = each_turn(bundle, bodies, "cortex-m7")
    assert twenty - ten == 10
    assert 10 + 7 <= ten <= 10 + 9
