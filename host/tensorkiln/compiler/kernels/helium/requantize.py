"""Takes vectors of sums to int8 codes, with only the steps that a layer's constants need."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.compiler.ir.trained import is_updatable
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.assembly import Thumb2
from tensorkiln.compiler.kernels.helium.assembly import STREAM
from tensorkiln.compiler.kernels.packing import bytes_as_words
from tensorkiln.compiler.kernels.portable.arithmetic import RESCALE
from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.tensors import Array

_TOP = 24  # bits below the top byte
CODE = Helper(
    "code",
    """\
$inline int8_t $self(uint32_t total, uint32_t multiplier, int8_t shift, int32_t zero_point,
                     int32_t low, int32_t high) {
    int64_t code = $rescale((int32_t)total, 0, (int32_t)multiplier, shift);
    code += zero_point;
    return (int8_t)(code < low ? low : code > high ? high : code);
}""",
    (RESCALE,),
)


class Requantizer:
    """For four filters, the stream has four multipliers and a word of shifts, unless shared.

    In a model that can be updated, the zero point follows them.
    """

    def __init__(self, layer: Conv) -> None:
        self._layer, self._codes = layer, layer.output
        # Those in the stream.
        self._zero_points = [layer.output.zero_point] if is_updatable() else []
        if self._zero_points:
            self._codes = replace(layer.output, zero_point=0)
        self.is_shared = (
            bool(np.ptp(layer.multipliers) == np.ptp(layer.shifts) == 0) and not is_updatable()
        )
        self._amplifies = bool(np.any(layer.shifts > 0)) or is_updatable()
        self.words = 0 if self.is_shared else 5 + len(self._zero_points)

    @property
    def zero_point(self) -> int:
        """What is left to add after `scale`."""
        return self._codes.zero_point

    def stream(self, multipliers: Array, shifts: Array) -> list[Array]:
        """For [block, 4] filters."""
        zeros = (np.full(len(shifts), zero) for zero in self._zero_points)
        return [] if self.is_shared else [multipliers, bytes_as_words(shifts), *zeros]

    def load(self, asm: Thumb2, spare: Sequence[str], scalar: str) -> None:
        """The next multipliers and shifts."""
        multiplier, shift, _ = spare
        if self.is_shared:
            factor = self._layer.multipliers[0], self._layer.shifts[0]
            for vector, value in zip((multiplier, shift), factor, strict=True):
                asm.set(scalar, int(value))
                asm(f"vdup.32 {vector}, {scalar}")
        else:
            asm(f"vldrw.u32 {multiplier}, [{STREAM}], #16")
            asm(f"vldrb.s32 {shift}, [{STREAM}], #4")

    @property
    def loads_once(self) -> bool:
        """Whether what `load` gives serves all filters, and `scale` leaves it as it is."""
        return self.is_shared and not self._amplifies

    def scale(self, asm: Thumb2, sums: Sequence[str], spare: Sequence[str], scalar: str) -> None:
        """Leaves steps from the zero point. It takes the three `spare` vectors that `load` took."""
        multiplier, shift, other = spare
        if self._amplifies:
            asm(f"vmov.i32 {other}, #0")
            asm(f"vmax.s32 {other}, {other}, {shift}")
            asm(f"vsub.i32 {shift}, {shift}, {other}")
            for total in sums:
                asm(f"vshl.s32 {total}, {total}, {other}")
        for total in sums:
            asm(f"vqrdmulh.s32 {total}, {total}, {multiplier}")
            if self._codes.low < self._codes.zero_point:  # ties round away from zero
                always = self._layer.shifts.max() < 0 and not self._zero_points
                if not always:
                    asm(f"vand {other}, {total}, {shift}")
                asm(f"vshr.s32 {other}, {total if always else other}, #31")
                asm(f"vqadd.s32 {total}, {total}, {other}")
            asm(f"vrshl.s32 {total}, {total}, {shift}")
        if self._zero_points:
            asm(f"ldr {scalar}, [{STREAM}], #4")
            for total in sums:
                asm(f"vqadd.s32 {total}, {total}, {scalar}")

    def set_limits(self, asm: Thumb2, bits: int, scalar: str) -> None:
        """In q6 and q7. They come before the zero point, so that nothing overflows."""
        for vector, limit in (("q6", self._codes.low), ("q7", self._codes.high)):
            asm.set(scalar, limit - self._codes.zero_point)
            asm(f"vdup.{bits} {vector}, {scalar}")

    def limit(self, asm: Thumb2, values: Sequence[str], bits: int, zero_point: str) -> None:
        """Leaves a code in the low byte of each lane."""
        for value in values:
            asm(f"vmax.s{bits} {value}, {value}, q6")
            asm(f"vmin.s{bits} {value}, {value}, q7")
            if self._codes.zero_point:
                asm(f"vadd.i{bits} {value}, {value}, {zero_point}")

    def _shift_in_c(self, stored: str) -> str:
        return stored

    def in_c(self, total: str, constants: str, lane: str) -> str:
        """The code for a total, where `constants` points at the stream's words for its four."""
        shift = self._shift_in_c(f"((const int8_t *)({constants} + 4))[{lane}]")
        codes, factor = (
            self._codes,
            f"{constants}[{lane}], {shift}",
        )
        if self.is_shared:
            factor = f"{self._layer.multipliers[0]}u, {self._layer.shifts[0]}"
        zero = f"(int32_t){constants}[5]" if self._zero_points else codes.zero_point
        return f"$code({total}, {factor}, {zero}, {codes.low}, {codes.high})"


class TopByte(Requantizer):
    """Under a ReLU, one sum rounds and adds the zero point, and a saturating shift leaves the code
    in each lane's top byte. The stream has those four addends too, and shifts to the left."""

    def __init__(self, layer: Conv) -> None:
        super().__init__(layer)
        self.words += 4

    @staticmethod
    def can_handle(layer: Conv) -> bool:
        codes, plain = layer.output, Requantizer(layer)
        is_relu = (codes.zero_point, codes.low, codes.high) == (-128, -128, 127)
        in_range = -23 <= layer.shifts.min() <= layer.shifts.max() < 0
        return is_relu and bool(in_range) and not (plain.is_shared or is_updatable())

    @property
    def zero_point(self) -> int:
        return 0

    def stream(self, multipliers: Array, shifts: Array) -> list[Array]:
        addends = (2 * self._codes.zero_point + 1) << np.maximum(-shifts - 1, 0)
        return [*super().stream(multipliers, _TOP + shifts), addends]

    def load(self, asm: Thumb2, spare: Sequence[str], scalar: str) -> None:
        super().load(asm, spare, scalar)
        asm(f"vldrw.u32 {spare[2]}, [{STREAM}], #16")

    def scale(self, asm: Thumb2, sums: Sequence[str], spare: Sequence[str], scalar: str) -> None:
        multiplier, shift, addend = spare
        for total in sums:
            asm(f"vqrdmulh.s32 {total}, {total}, {multiplier}")
            asm(f"vqadd.s32 {total}, {total}, {addend}")
            asm(f"vqshl.s32 {total}, {total}, {shift}")

    def set_limits(self, asm: Thumb2, bits: int, scalar: str) -> None:
        """It needs none."""

    def limit(self, asm: Thumb2, values: Sequence[str], bits: int, zero_point: str) -> None:
        for value in values:
            asm(f"vshr.s32 {value}, {value}, #{_TOP}")

    def _shift_in_c(self, stored: str) -> str:
        return f"(int8_t)({stored} - {_TOP})"
