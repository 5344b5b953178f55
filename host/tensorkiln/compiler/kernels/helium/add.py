"""The sum of two int8 tensors, in a tail-predicated loop that gathers from the table."""

from tvm import tirx

from tensorkiln.compiler.ir.layers import TabledAdd
from tensorkiln.compiler.kernels.assembly import CFallback, Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder
from tensorkiln.compiler.kernels.helium.assembly import HAS_HELIUM
from tensorkiln.compiler.kernels.portable.add import add_tensors
from tensorkiln.compiler.kernels.program import Helper, Kernel

_RUN = 256  # elements in a call, by which the output has to trail the input that it overwrites


def add(layer: TabledAdd) -> Kernel:
    k = KernelBuilder()
    *tensors, table = add_tensors(k, layer)
    with k.loop("run", -(-layer.count // _RUN)) as run:
        count = k.let("count", tirx.min(layer.count - run * _RUN, _RUN))
        pointers = [(tensor + run * _RUN).pointer(count) for tensor in tensors]
        k.call(_routine(layer), *pointers, table.pointer(), count)
    return k.finish("add", "VMLA and a table")


def _routine(layer: TabledAdd) -> Helper:
    asm, low, high = Thumb2(), layer.output.low, layer.output.high
    for vector, limit in (("q2", low), ("q3", high)):
        asm.set("r4", limit)
        asm(f"vdup.32 {vector}, r4")
    asm.set("r4", layer.slope)
    asm(f"ldr r5, [sp, #{asm.SAVED_BYTES}]", "count")
    asm("dlstp.32 lr, r5")
    top = asm.label()
    asm("vldrb.u32 q1, [r1], #4")
    asm("vldrw.u32 q0, [r3, q1, uxtw #2]")
    asm("vldrb.s32 q1, [r0], #4")
    asm("vmla.s32 q0, q1, r4")
    asm(f"vshr.s32 q0, q0, #{layer.shift}")
    asm("vmax.s32 q0, q0, q2")
    asm("vmin.s32 q0, q0, q3")
    asm("vstrb.32 q0, [r2], #4")
    asm(f"letp lr, {top}")
    in_c = f"""\
for (int32_t i = 0; i < count; i++) {{
    const int32_t code = (a[i] * {layer.slope} + table[(uint8_t)b[i]]) >> {layer.shift};
    output[i] = (int8_t)(code < {low} ? {low} : code > {high} ? {high} : code);
}}"""
    parameters = "const int8_t *a, const int8_t *b, int8_t *output, const int32_t *table"
    return asm.routine(
        "add",
        "Adds codes.",
        [*parameters.split(", "), "int32_t count"],
        CFallback(HAS_HELIUM, in_c),
    )
