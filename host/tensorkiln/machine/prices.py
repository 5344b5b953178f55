"""What the operations of C cost: the core's time for the instructions that compilers make of them.

No core has figures of its own here. Each runs the same few lines through its pipeline.
"""

from collections.abc import Mapping

from tensorkiln.machine.cost import Cost
from tensorkiln.machine.encodings import thumb_size
from tensorkiln.machine.instructions import Kind, parse
from tensorkiln.machine.pipeline import Facts, Pipeline

# How many operations each has, and its code, which waits for results about as often as GCC's does.
_THUMB2: dict[str, tuple[float, str]] = {
    "arithmetic": (3, "add r0, r0, r8; adds r2, r3; sub r0, r0, r2"),
    "multiply": (2, "mul r0, r1, r8; mul r1, r2, r8"),
    "multiply-add": (2, "mla r0, r1, r2, r0; mla r3, r1, r4, r3"),
    "long multiply": (1, "smull r0, r1, r2, r3"),
    "divide": (1, "sdiv r0, r1, r2"),
    "saturate": (2, "ssat r0, #8, r0; ssat r1, #8, r1"),
    "select": (1, "cmp r0, r1; it gt; movgt r0, r1"),
    "load": (2, "ldr r0, [r8]; ldrb r1, [r8]; movs r2, r1"),
    "store": (1, "str r0, [r8]"),
    "spill": (1, "str r0, [sp]; ldr r1, [sp]"),
    "branch": (2, "cmp r0, r1; beq on; cmp r0, r2; bne away"),
    "turn": (1, "cmp r0, r8; bne away"),
    "call": (1, "mov r0, r4; mov r1, r5; mov r2, r6; bl away"),
    "frame": (1, "push {r4-r10, lr}; pop {r4-r10, lr}; bx away"),
    "float": (3, "vadd.f32 s0, s0, s1; vmul.f32 s2, s3, s4; vadd.f32 s0, s0, s2"),
    "float multiply-add": (2, "vfma.f32 s0, s1, s2; vfma.f32 s3, s1, s4"),
    "float divide": (1, "vdiv.f32 s0, s1, s2"),
    "float compare": (1, "vcmp.f32 s0, s1; vmrs apsr, fpscr"),
    "float conversion": (1, "vmov s0, r0; vcvt.f32.s32 s0, s0"),
}
# With eight registers to compute in, many values wait in the upper ones or on the stack.
_THUMB1 = {
    **_THUMB2,
    "arithmetic": (3, "adds r0, r1; movs r2, r3; eors r2, r4; subs r0, r2"),
    "multiply": (2, "movs r0, r1; muls r0, r2; muls r1, r2"),
    "multiply-add": (1, "movs r0, r1; muls r0, r2; mov r8, r0; add r9, r8"),
    "multiply high": (0.25, "movs r0, r1; asrs r2, r0, #16; muls r0, r2; mov r8, r0; add r3, r8"),
    "select": (2, "cmp r0, r1; ble away; cmp r0, r2; bgt on; b away; movs r0, r2"),
    "load": (3, "ldr r0, [r1]; ldr r3, [sp]; ldrsb r3, [r3, r4]; movs r2, #1; ldrsb r2, [r1, r2]"),
    "store": (2, "str r0, [r1]; ldr r3, [sp]; strb r0, [r3, r4]"),
}
# Where instructions are counted, no load waits, and a branch compares by itself as in RISC-V.
_OTHER = {
    **_THUMB2,
    "select": (2, "bgt on; blt on; movs r0, r1"),
    "load": (1, "ldr r0, [r8]"),
    "turn": (1, "bne away"),
}
# Those that some cores do without, as so many of the others. The C library's are from the meter.
_SOFTWARE: dict[str, Mapping[str, float]] = {
    "multiply-add": {"multiply": 1, "arithmetic": 1},
    "step": {"arithmetic": 0.5},  # of a pointer, which an access often makes by the way
    "entry": {"arithmetic": 2},  # into a loop
    "long multiply": {"call": 1, "multiply": 6, "arithmetic": 22},
    "divide": {"call": 1, "arithmetic": 30},
    "divide by constant": {"long multiply": 1, "arithmetic": 2},
    "saturate": {"select": 2},
    "multiply high": {"long multiply": 1},
    "float": {"call": 1, "arithmetic": 20, "long multiply": 0.4, "saturate": 9, "branch": 2},
    "float multiply-add": {"float": 2},
    "float divide": {"float": 3},
    "float compare": {"float": 0.7},
    "float conversion": {"float": 0.7},
    "double": {"call": 1, "arithmetic": 40, "long multiply": 2, "saturate": 4, "branch": 3},
    "function": {"float": 16, "float compare": 1, "branch": 2, "arithmetic": 6},
}
_LACKING = {
    "thumb1": ("long multiply", "divide", "saturate"),
    "thumb2": (),
    "other": ("multiply-add", "saturate"),
}
_TURNS = 4


def prices(pipeline: Pipeline, instruction_set: str, has_fpu: bool) -> dict[str, Cost]:
    """`instruction_set` is "thumb1", "thumb2" or "other"."""
    code = {"thumb1": _THUMB1, "thumb2": _THUMB2, "other": _OTHER}[instruction_set]
    found = {
        name: _steady(pipeline, lines.split("; ")) * (1 / count)
        for name, (count, lines) in code.items()
        if name not in _LACKING[instruction_set] and (has_fpu or "float" not in name)
    }
    for name, parts in _SOFTWARE.items():
        if name not in found:
            total = sum((found[part] * count for part, count in parts.items()), Cost())
            is_called = "call" in parts or "float" in parts
            size = found["call"].code_bytes if is_called else total.code_bytes
            found[name] = Cost(total.work, 0, size, total.work)
    return found


def _steady(pipeline: Pipeline, lines: list[str]) -> Cost:
    """Once it has run before. A branch to `away` is taken."""
    instructions = [parse(line, thumb_size(line)) for line in lines]
    code = [
        (each, Facts(is_taken=each.kind is Kind.BRANCH and "away" in line, bank=index % 2))
        for index, (each, line) in enumerate(zip(instructions, lines, strict=True))
    ]
    cycles = pipeline.run(code * _TURNS, pipeline.run(code)[1])[0] / _TURNS
    return Cost(cycles, 0, sum(each.size for each in instructions), cycles)
