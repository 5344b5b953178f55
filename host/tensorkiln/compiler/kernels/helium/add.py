"""The sum of two int8 tensors, in a tail-predicated loop that gathers from the table."""

from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.layers import RescaledAdd, TabledAdd
from tensorkiln.compiler.kernels.assembly import CFallback, Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder
from tensorkiln.compiler.kernels.helium.assembly import HAS_HELIUM
from tensorkiln.compiler.kernels.portable.add import add_tensors
from tensorkiln.compiler.kernels.portable.arithmetic import RESCALE
from tensorkiln.compiler.kernels.program import Helper, Kernel

_RUN = 256  # elements in a call, by which the output has to trail the input that it overwrites


def add(layer: TabledAdd) -> Kernel:
    return _by_runs(layer, _routine(layer), "VMLA and a table")


def rescaled_add(layer: RescaledAdd) -> Kernel:
    """The factor and the zero point follow the tables."""
    table = np.append(layer.table, [layer.slope, -layer.shift, layer.output.zero_point])
    whole = replace(layer, table=table.astype(np.int32))
    return _by_runs(whole, _rescaling_routine(layer), "two tables and VQRDMULH")


def _by_runs(layer: TabledAdd, routine: Helper, method: str) -> Kernel:
    k = KernelBuilder()
    *tensors, table = add_tensors(k, layer)
    with k.loop("run", -(-layer.count // _RUN)) as run:
        count = k.let("count", tirx.min(layer.count - run * _RUN, _RUN))
        pointers = [(tensor + run * _RUN).pointer(count) for tensor in tensors]
        k.call(routine, *pointers, table.pointer(), count)
    return k.finish("add", method)


def _routine(layer: TabledAdd) -> Helper:
    asm = Thumb2()
    asm.set("r4", layer.slope)
    body = [
        "vldrb.u32 q1, [r1], #4",
        "vldrw.u32 q0, [r3, q1, uxtw #2]",
        "vldrb.s32 q1, [r0], #4",
        "vmla.s32 q0, q1, r4",
        f"vshr.s32 q0, q0, #{layer.shift}",
    ]
    return _loop(
        asm, layer, body, f"(a[i] * {layer.slope} + table[(uint8_t)b[i]]) >> {layer.shift}"
    )


def _rescaling_routine(layer: RescaledAdd) -> Helper:
    asm = Thumb2()
    for word, register in enumerate(("r4", "r7", "r8"), 512):
        asm(f"ldr {register}, [r3, #{4 * word}]")
    asm.add("r6", 4 * 256, "r3")
    body = [
        "vldrb.u32 q1, [r0], #4",
        "vldrw.u32 q0, [r3, q1, uxtw #2]",
        "vldrb.u32 q3, [r1], #4",
        "vldrw.u32 q1, [r6, q3, uxtw #2]",
        "vadd.i32 q0, q0, q1",
        "vqrdmulh.s32 q0, q0, r4",
        "vshr.s32 q1, q0, #31",  # ties round away from zero
        "vadd.i32 q0, q0, q1",
        "vrshl.s32 q0, r7",
        "vadd.i32 q0, q0, r8",
        f"vmov.i32 q3, #{layer.output.high}",  # which the second index has replaced
    ]
    terms = "table[(uint8_t)a[i]], table[256 + (uint8_t)b[i]]"
    in_c = f"$rescale({terms}, table[512], table[513]) + table[514]"
    return _loop(asm, layer, body, in_c, RESCALE)


def _loop(asm: Thumb2, layer: TabledAdd, body: list[str], code: str, *needs: Helper) -> Helper:
    """`body` leaves codes in q0 that are yet to be limited, and `code` is one of them in C."""
    low, high = layer.output.low, layer.output.high
    for vector, limit in (("q2", low), ("q3", high)):
        asm.set("r5", limit)
        asm(f"vdup.32 {vector}, r5")
    asm(f"ldr r5, [sp, #{asm.SAVED_BYTES}]", "count")
    asm("dlstp.32 lr, r5")
    top = asm.label(lambda arguments: arguments[4].value / 4)
    for instruction in body:
        asm(instruction)
    asm("vmax.s32 q0, q0, q2")
    asm("vmin.s32 q0, q0, q3")
    asm("vstrb.32 q0, [r2], #4")
    asm(f"letp lr, {top}")
    in_c = f"""\
for (int32_t i = 0; i < count; i++) {{
    const int32_t code = {code};
    output[i] = (int8_t)(code < {low} ? {low} : code > {high} ? {high} : code);
}}"""
    parameters = "const int8_t *a, const int8_t *b, int8_t *output, const int32_t *table"
    return asm.routine(
        "add",
        "Adds codes.",
        [*parameters.split(", "), "int32_t count"],
        CFallback(HAS_HELIUM, in_c, needs),
    )
