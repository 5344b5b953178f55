"""SMLAD for the layers whose results C makes: those with int16 inputs, weights or outputs."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.assembly import Cursor, Thumb2
from tensorkiln.compiler.kernels.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.dsp.lanes import lanes_of
from tensorkiln.compiler.kernels.dsp.requantize import Requantizer
from tensorkiln.compiler.kernels.packing import pack_halves
from tensorkiln.compiler.kernels.patches import Widened
from tensorkiln.compiler.kernels.portable.conv import SummingTile
from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.tiling import split_loop
from tensorkiln.machine import Machine
from tensorkiln.tensors import Array

_REACH = range(Thumb2.MAX_OFFSET + 1)
_UNROLL = 144


def tiles(layer: Conv, machine: Machine) -> Iterator[SummingTile]:
    """The products must fit 32 bits, even where the bias and the rest take 64."""
    fits = layer.products_fit_int32 or layer.sum_dtype == "int32"
    if (
        fits
        and machine.hardware.registers >= 13
        and not Requantizer.can_handle(layer, may_widen=True)
    ):
        for pixels, block in ((3, 2), (2, 2), (1, 4), (1, 2)):
            yield _SumTile(lanes_of(layer, pixels), block, _UNROLL)


class _SumTile(SummingTile):
    """A word of int8 weights has two taps of two filters, and one of int16 two taps of one."""

    key, method = "smlad-sums", "SMLAD into sums"
    patches: Widened
    lanes = 2

    @property
    def sum_dtype(self) -> str:
        return "int32"

    @property
    def _is_wide(self) -> bool:
        return bool(self.layer.weights.dtype == np.int16)

    @property
    def _step_length(self) -> int:
        weights = self.block if self._is_wide else 3 * self.block // 2
        return int(self.pixels + weights + self.pixels * self.block)

    def packed(self) -> Array:
        weights = self.weights().astype(np.int64)
        weights = np.pad(weights, [(0, 0), (0, 0), (0, self.patches.length % 2)])
        if not self._is_wide:
            weights = 256 * weights[:, 1::2] + (weights[:, 0::2] & 0xFF)
        return pack_halves(weights[..., 0::2], weights[..., 1::2]).swapaxes(1, 2).astype(np.uint32)

    def emit_sums(
        self,
        k: KernelBuilder,
        patches: Place,
        weights: Place,
        sums: Place,
        first: Expr,
        blocks: Expr,
    ) -> None:
        k.call(self._routine(), patches.pointer(), weights.pointer(), sums.pointer(), blocks)

    def _routine(self) -> Helper:
        asm, count = Thumb2(), self.pixels * self.block
        spare, totals = Thumb2.REGISTERS[2:-count], Thumb2.REGISTERS[-count:]
        head, turns, unroll = split_loop(self.patches.steps, self.unroll // self._step_length)
        has_counter = self.pixels + self.block < len(spare)
        asm.push(["r0", "r2", "r3", "r4"], "patches, sums, blocks, turns")
        top = asm.label(lambda arguments: arguments[3].value)
        patches, stream = Cursor(asm, "r0", _REACH), Cursor(asm, "r1", _REACH)
        asm("ldr r0, [sp]")

        def emit_steps(steps: range) -> None:
            codes, weights = spare[: self.pixels], spare[self.pixels :][: self.block]
            for step in steps:
                is_last = turns > 0 and step == steps[-1]
                loaded = weights if self._is_wide else weights[0::2]
                for register in loaded:
                    stream.load(register, stream.read, is_last and register == loaded[-1])
                    stream.read += 4
                for index, code in enumerate(codes, step * self.pixels):
                    patches.load(code, 4 * index, is_last and code == codes[-1])
                for low, high in () if self._is_wide else zip(loaded, weights[1::2], strict=True):
                    asm(f"sxtb16 {high}, {low}, ror #8")
                    asm(f"sxtb16 {low}, {low}")
                for total, (weight, code) in zip(totals, product(weights, codes), strict=True):
                    factors = f"{total}, {code}, {weight}"
                    asm(f"smlad {factors}, {total}" if step else f"smuad {factors}")

        emit_steps(range(head))
        if turns:
            if has_counter:
                with asm.repeat(spare[-1], turns):
                    emit_steps(range(head, head + unroll))
            else:
                with patches.until(4 * self.pixels * unroll * turns, turns, "r2", "[sp, #12]"):
                    emit_steps(range(head, head + unroll))
        stream.move(stream.read)
        asm("ldrd r2, r3, [sp, #4]")
        asm(f"stm r2!, {{{', '.join(totals)}}}")
        asm("subs r3, #1")
        asm("strd r2, r3, [sp, #4]")
        asm(f"bne {top}")
        return asm.routine(
            "sums",
            f"Blocks of {self.block} filters on {self.pixels} patch(es) of {self.patches.length}.",
            ["const void *patches", "const void *weights", "int32_t *sums", "int32_t blocks"],
        )
