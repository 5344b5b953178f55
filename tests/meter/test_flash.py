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


def each_turn(bundle, bodies, **changes):
    """The work, the wait for code and the wait for data of each body. r0 is in RAM."""
    loops = [
        f"""M_LAYER_HOOK({layer}); __asm__ volatile(
            "mov r5, #{TURNS}; movw r1, #:lower16:table; movt r1, #:upper16:table;"
            ".balign 8; 1: mov r0, %0; {body}; subs r5, #1; bne 1b"
            : : "r"(arena) : "r0", "r1", "r2", "r3", "r5", "memory");"""
        for layer, body in enumerate(["", *bodies])
    ]
    bundle.sources[0].write_text(f"""#include "m.h"
        const _Alignas(8) int table[128] = {{1}};
        void m_init(m_arena_t *arena) {{}}
        int m_run(m_arena_t *arena) {{ {"".join(loops)} M_LAYER_HOOK({len(loops)}); return 0; }}""")
    found = measure(bundle, hardware=CPUS["cortex-m4"].hardware.overridden(changes))
    empty, *rows = zip(found.work, found.code_waits, found.data_waits, strict=True)
    return [tuple(round((a - b) / TURNS) for a, b in zip(row, empty, strict=True)) for row in rows]


def test_loads_and_stores(bundle):
    work = {
        "ldr r2, [r0]; ldr r3, [r0, #4]": 3,
        "ldr r2, [r0], #4; ldr r3, [r0], #4": 4,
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
