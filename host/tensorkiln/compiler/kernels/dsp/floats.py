"""The inner routine of a float convolution, for the FPU of a Cortex-M."""

from collections.abc import Iterator

import numpy as np

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import FloatConv
from tensorkiln.compiler.kernels.assembly import CFallback, Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.compact import WIDENERS
from tensorkiln.compiler.kernels.movers import BlockMover
from tensorkiln.compiler.kernels.patches import Patches
from tensorkiln.compiler.kernels.portable.conv import SummingTile
from tensorkiln.compiler.kernels.tiling import split_loop
from tensorkiln.machine import Machine

_UNROLL = 176
_WEIGHTS, _SUMS, _BLOCKS, _COUNTER = "r1", "r2", "r3", "lr"
_LOAD_CYCLES = {"float32": 1, "float16": 1.5, "bfloat16": 3, "int8": 3.5}  # for each weight


def tiles(layer: FloatConv, machine: Machine) -> Iterator[SummingTile]:
    if machine.hardware.fpu:
        for pixels, block in (
            (4, 4),
            (5, 4),
            (3, 4),
            (2, 8),
            (1, 8),
            (1, 4),
            (4, 2),
            (4, 1),
            (1, 2),
        ):
            if block % 2 == 0 or layer.weights.dtype == np.float32:  # others come in pairs
                patches = Patches(layer, pixels, BlockMover())
                yield (_FusedTile if machine.hardware.dual_issue else _ScalarTile)(
                    patches, block, _UNROLL
                )


class FloatTile(SummingTile):
    """The loops around a step, in which one element of each patch meets a block of filters."""

    condition: str
    step_length: int

    @property
    def stored(self) -> str:
        return str(self.layer.weights.dtype.name)

    def emit_step(self, asm: Thumb2, patches: list[str], offset: int, is_first: bool) -> None:
        """The weights' pointer moves on, and `offset` counts from those of the patches."""
        raise NotImplementedError

    def emit_stores(self, asm: Thumb2) -> None:
        """The pointer to the sums moves on to the next block's."""
        raise NotImplementedError

    def emit_sums(
        self,
        k: KernelBuilder,
        patches: Place,
        weights: Place,
        sums: Place,
        first: Expr,
        blocks: Expr,
    ) -> None:
        length, asm = self.patches.length, Thumb2(float_registers=True)
        pointers = ["r4", "r5", "r6", "r7", "r8"][: self.pixels]
        head, turns, unroll = split_loop(length, min(self.unroll // self.step_length, 32))
        top = asm.label(lambda arguments: arguments[3].value)
        for pixel, patch in enumerate(pointers):
            asm.add(patch, 4 * pixel * length, "r0")
        for step in range(head):
            self.emit_step(asm, pointers, 4 * step, is_first=step == 0)
        if turns:
            with asm.repeat(_COUNTER, turns):
                for step in range(head, head + unroll):
                    self.emit_step(asm, pointers, 4 * step, is_first=False)
                for patch in pointers:
                    asm.add(patch, 4 * unroll)
        self.emit_stores(asm)
        asm(f"subs {_BLOCKS}, #1")
        asm(f"bne {top}")
        routine = asm.routine(
            "sums",
            f"Blocks of {self.block} filters over {self.pixels} patch(es) of {length} floats.",
            ["const float *patches", "const void *weights", "float *sums", "int32_t blocks"],
            self._in_c(),
        )
        k.call(routine, patches.pointer(), weights.pointer(), sums.pointer(), blocks)

    def _in_c(self) -> CFallback:
        length, block, pixels = self.patches.length, self.block, self.pixels
        widener, weight = WIDENERS.get(self.stored), f"first[j * {block}]"
        weight = f"${widener.name}({weight})" if widener else weight
        c_type = {"float32": "float", "int8": "int8_t"}.get(self.stored, "uint16_t")
        body = f"""\
for (int32_t i = 0; i < blocks * {block * pixels}; i++) {{
    const int32_t filter = i / {pixels}, pixel = i % {pixels};
    const {c_type} *first = weights;
    first += filter / {block} * {block * length} + filter % {block};
    float sum = 0;
    for (int32_t j = 0; j < {length}; j++) {{
        sum += patches[pixel * {length} + j] * {weight};
    }}
    sums[filter * {self.sum_index(1, 0)} + pixel * {self.sum_index(0, 1)}] = sum;
}}"""
        return CFallback(self.condition, body, (widener,) if widener else ())


class _ScalarTile(FloatTile):
    """VFMA takes three cycles, and VMUL with VADD two, if no result is used at once."""

    key, method = "vmul-vadd", "VMUL and VADD"
    condition = "defined(__ARM_FP) && (__ARM_FP & 4)"

    def __init__(self, patches: Patches, block: int, unroll: int) -> None:
        super().__init__(patches, block, unroll)
        self.step_length = (
            1 + self.pixels + round(_LOAD_CYCLES[self.stored] * block) + 2 * self.pixels * block
        )

    def emit_step(self, asm: Thumb2, patches: list[str], offset: int, is_first: bool) -> None:
        count = self.pixels * self.block
        first_input = count + self.block
        self._load_weights(asm, range(count, first_input))
        for pixel, patch in enumerate(patches):
            asm(f"vldr s{first_input + pixel}, [{patch}, #{offset}]")
        self.emit_products(asm, is_first)

    def _load_weights(self, asm: Thumb2, registers: range) -> None:
        if self.stored == "float32":
            asm(f"vldm {_WEIGHTS}!, {{{_span(registers[0], self.block)}}}")
        elif self.stored == "float16":  # they arrive in the upper half of their registers
            packed = registers[self.block // 2 :]
            asm(f"vldm {_WEIGHTS}!, {{{_span(packed[0], len(packed))}}}")
            for index, register in enumerate(registers):
                asm(f"vcvt{'bt'[index % 2]}.f32.f16 s{register}, s{packed[index // 2]}")
        else:
            for register in registers[::2]:
                if self.stored == "int8":
                    asm(f"ldrsb r11, [{_WEIGHTS}, #1]")
                    asm(f"ldrsb r10, [{_WEIGHTS}], #2")
                else:
                    asm(f"ldr r11, [{_WEIGHTS}], #4")
                    asm("lsl r10, r11, #16")
                    asm("bfc r11, #0, #16")
                asm(f"vmov s{register}, s{register + 1}, r10, r11")
            for register in registers if self.stored == "int8" else ():
                asm(f"vcvt.f32.s32 s{register}, s{register}")

    def emit_products(self, asm: Thumb2, is_first: bool) -> None:
        count = self.pixels * self.block
        first_input = count + self.block
        for total in range(count + 1):
            if total < count:
                member, pixel = divmod(total, self.pixels)
                product = total if is_first else 30 + total % 2
                asm(f"vmul.f32 s{product}, s{count + member}, s{first_input + pixel}")
            if total and not is_first:
                asm(f"vadd.f32 s{total - 1}, s{total - 1}, s{30 + (total - 1) % 2}")

    def emit_stores(self, asm: Thumb2) -> None:
        asm(f"vstm {_SUMS}!, {{{_span(0, self.pixels * self.block)}}}")


class _FusedTile(_ScalarTile):
    """For cores that issue a load beside each VMLA, and hide its latency among other sums."""

    key, method = "vmla", "VMLA"

    def __init__(self, patches: Patches, block: int, unroll: int) -> None:
        super().__init__(patches, block, unroll)
        self.step_length -= self.pixels * block

    def emit_products(self, asm: Thumb2, is_first: bool) -> None:
        count = self.pixels * self.block
        for total, (member, pixel) in enumerate(np.ndindex(self.block, self.pixels)):
            factors = f"s{count + member}, s{count + self.block + pixel}"
            asm(f"{'vmul' if is_first else 'vmla'}.f32 s{total}, {factors}")


def _span(first: int, count: int) -> str:
    return f"s{first}-s{first + count - 1}" if count > 1 else f"s{first}"
