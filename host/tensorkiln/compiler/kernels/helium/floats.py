"""The inner routine of a float convolution: a vector of four filters times one input at a time."""

from collections.abc import Iterator

import numpy as np

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import FloatConv
from tensorkiln.compiler.kernels.assembly import Thumb2
from tensorkiln.compiler.kernels.dsp.floats import FloatTile
from tensorkiln.compiler.kernels.helium.assembly import STREAM, VECTORS
from tensorkiln.compiler.kernels.patches import Patches
from tensorkiln.machine import Machine

_UNROLL = 96
_WIDEN_HALVES = ".inst.w 0xfe3fee0f"  # `vcvtb.f32.f16 q7, q7`, which binutils 2.40 encodes wrongly
_LOADS = {  # four weights, as floats
    "float32": [f"vldrw.u32 q7, [{STREAM}], #16"],
    "float16": [f"vldrh.u32 q7, [{STREAM}], #8", _WIDEN_HALVES],
    "bfloat16": [f"vldrh.u32 q7, [{STREAM}], #8", "vshl.i32 q7, q7, #16"],
    "int8": [f"vldrb.s32 q7, [{STREAM}], #4", "vcvt.f32.s32 q7, q7"],
}


def tiles(layer: FloatConv, machine: Machine) -> Iterator[FloatTile]:
    if machine.hardware.fpu:
        for pixels, vectors in ((3, 2), (2, 3), (5, 1), (1, 1), (1, 2), (1, 4)):
            yield _VectorTile(Patches(layer, pixels, VECTORS), 4 * vectors, _UNROLL)


class _VectorTile(FloatTile):
    key, method = "vfma-vectors", "VFMA on vectors"
    condition = "defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & 2)"

    def __init__(self, patches: Patches, block: int, unroll: int) -> None:
        super().__init__(patches, block, unroll)
        self._vectors = block // 4
        self.step_length = self.pixels + self._vectors * (len(_LOADS[self.stored]) + self.pixels)

    def sum_index(self, member: Expr, pixel: Expr) -> Expr:
        return pixel * self.chunk + member

    def emit_step(self, asm: Thumb2, patches: list[str], offset: int, is_first: bool) -> None:
        inputs = ("r10", "r11", "r12")
        for vector, pixel in np.ndindex(self._vectors, self.pixels):
            for load in _LOADS[self.stored] if pixel == 0 else ():
                asm(load)
            if vector == 0:
                asm(f"ldr {inputs[pixel % 3]}, [{patches[pixel]}, #{offset}]")
            total = pixel * self._vectors + vector
            asm(f"{'vmul' if is_first else 'vfma'}.f32 q{total}, q7, {inputs[pixel % 3]}")

    def emit_stores(self, asm: Thumb2) -> None:
        for total, (pixel, vector) in enumerate(np.ndindex(self.pixels, self._vectors)):
            asm(f"vstrw.32 q{total}, [r2, #{4 * self.sum_index(4 * vector, pixel)}]")
        asm.add("r2", 4 * self.block)
