"""Each pipeline on sequences whose cycles Arm, or github.com/jnk0le/random, has published."""

import pytest

from tensorkiln.machine import cores
from tensorkiln.machine.encodings import thumb_size
from tensorkiln.machine.instructions import parse
from tensorkiln.machine.pipeline import Facts


def each_turn(pipeline, text):
    lines = text.split("; ")
    code = [(parse(line, thumb_size(line)), Facts(bank="#4]" in line)) for line in lines]
    return pipeline.run(code * 12, pipeline.run(code * 4)[1])[0] / 12


@pytest.mark.parametrize(
    ("pipeline", "text", "cycles"),
    [
        (cores.M0PLUS, "ldr r0, [r1]; ldm r1!, {r2, r3}; muls r0, r2", 2 + 3 + 1),
        (cores.M3, "mla r0, r1, r2, r0; mul r3, r1, r2", 3),
        (cores.M4, "ldr r0, [r7]; ldr r1, [r7]; ldr r2, [r1]; smlad r3, r0, r1, r3", 2 + 1 + 2 + 1),
        (cores.M4, "vmul.f32 s0, s1, s2; vadd.f32 s3, s3, s0", 3),
        (cores.M33, "ldr r0, [r7]; smlad r3, r0, r1, r3", 3),
        (cores.M33, "ldr r0, [r7]; ldr r1, [r7]; smlad r3, r0, r2, r3; smlad r3, r1, r2, r3", 4),
        (cores.M33, "cmp r0, #1; it gt; movgt r0, #1", 2),
        (cores.M33, "vfma.f32 s0, s1, s2; vfma.f32 s3, s1, s2", 6),
        (cores.M7, "ldr r0, [r7]; smlad r3, r1, r2, r3", 1),
        (cores.M7, "sxtb16 r0, r4; smlad r3, r1, r2, r3", 1),
        (cores.M7, "smlad r3, r1, r2, r3; str r0, [r7]", 2),
        (cores.M7, "ldr r0, [r7]; ldr r1, [r7, #4]", 1),
        (cores.M7, "ldr r0, [r7]; ldr r1, [r7]", 2),
        (cores.M7, "ldm r7, {r0, r1, r2}; adds r4, #1", 3),
        (cores.M7, "vfma.f32 s0, s1, s2", 3),
        (cores.M55, "vldrb.u8 q0, [r0], #16; vmladava.s8 r2, q0, q1", 2),
        (cores.M55, "vadd.i32 q0, q1, q2; vadd.i32 q3, q1, q2", 4),
        (cores.M55, "vmul.i32 q0, q1, q2; vadd.i32 q3, q3, q0", 3),
        (cores.M55, "vldrb.u8 q0, [r0, q1]", 8),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_cycles_in_a_steady_state(pipeline, text, cycles):
    assert each_turn(pipeline, text) == cycles
