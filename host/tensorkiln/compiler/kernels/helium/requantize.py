"""Takes vectors of sums to int8 codes, with only the steps that a layer's constants need."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.helium.vectors import streamed
from tensorkiln.compiler.kernels.routines import Register, Routine
from tensorkiln.compiler.kernels.weights.packing import bytes_as_words
from tensorkiln.tensors import Array

_TOP = 24  # bits below the top byte


class Requantizer:
    """For four filters, the stream has four multipliers and a word of shifts, unless shared.

    In a model that can be updated, the zero point follows them.
    """

    def __init__(self, layer: Conv) -> None:
        self._layer, self._codes = layer, layer.output
        # Those in the stream.
        self._zero_points = [layer.output.zero_point] if layer.is_updatable else []
        if self._zero_points:
            self._codes = replace(layer.output, zero_point=0)
        self.is_shared = (
            bool(np.ptp(layer.multipliers) == np.ptp(layer.shifts) == 0) and not layer.is_updatable
        )
        self._amplifies = bool(np.any(layer.shifts > 0)) or layer.is_updatable
        self.words = 0 if self.is_shared else 5 + len(self._zero_points)

    @property
    def zero_point(self) -> int:
        """What is left to add after `scale`."""
        return self._codes.zero_point

    def stream(self, multipliers: Array, shifts: Array) -> list[Array]:
        """For [block, 4] filters."""
        zeros = (np.full(len(shifts), zero) for zero in self._zero_points)
        return [] if self.is_shared else [multipliers, bytes_as_words(shifts), *zeros]

    def load(self, r: Routine) -> list[Register]:
        """The next multipliers and shifts."""
        if self.is_shared:
            factor = self._layer.multipliers[0], self._layer.shifts[0]
            return [r("vdup.32", r.constant(int(value))) for value in factor]
        return [streamed(r, "vldrw.u32", 16), streamed(r, "vldrb.s32", 4)]

    @property
    def loads_once(self) -> bool:
        """Whether what `load` gives serves all filters, and `scale` leaves it as it is."""
        return self.is_shared and not self._amplifies

    def scale(
        self, r: Routine, sums: Sequence[Register], constants: Sequence[Register]
    ) -> list[Register]:
        """Gives steps from the zero point."""
        (multiplier, shift), results = constants, []
        if self._amplifies:
            left = r("vmax.s32", r("vmov.i32", 0), shift)
            shift, sums = r("vsub.i32", shift, left), [r("vshl.s32", each, left) for each in sums]
        for total in sums:
            total = r("vqrdmulh.s32", total, multiplier)
            if self._codes.low < self._codes.zero_point:  # ties round away from zero
                always = self._layer.shifts.max() < 0 and not self._zero_points
                signs = r("vshr.s32", total if always else r("vand.i32", total, shift), 31)
                total = r("vqadd.s32", total, signs)
            results.append(r("vrshl.s32", total, shift))
        if self._zero_points:
            zero = streamed(r, "ldr", 4)
            return [r("vqadd.s32 r", each, zero) for each in results]
        return results

    def limits(self, r: Routine, bits: int) -> list[Register]:
        """They come before the zero point, so that nothing overflows."""
        ends = (each - self._codes.zero_point for each in (self._codes.low, self._codes.high))
        return [r(f"vdup.{bits}", r.constant(each)) for each in ends]

    def limited(
        self,
        r: Routine,
        value: Register,
        bits: int,
        limits: Sequence[Register],
        zero: Register | None,
    ) -> Register:
        """With a code in the low byte of each lane."""
        value = r(f"vmin.s{bits}", r(f"vmax.s{bits}", value, limits[0]), limits[1])
        code: Register = r(f"vadd.i{bits} r", value, zero) if zero else value
        return code

    def zero(self, r: Routine) -> Register | None:
        return r.constant(self.zero_point & 0xFF) if self.zero_point else None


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
        return is_relu and bool(in_range) and not (plain.is_shared or layer.is_updatable)

    @property
    def zero_point(self) -> int:
        return 0

    def stream(self, multipliers: Array, shifts: Array) -> list[Array]:
        addends = (2 * self._codes.zero_point + 1) << np.maximum(-shifts - 1, 0)
        return [*super().stream(multipliers, _TOP + shifts), addends]

    def load(self, r: Routine) -> list[Register]:
        return [*super().load(r), streamed(r, "vldrw.u32", 16)]

    def scale(
        self, r: Routine, sums: Sequence[Register], constants: Sequence[Register]
    ) -> list[Register]:
        multiplier, shift, addend = constants
        return [
            r("vqshl.s32", r("vqadd.s32", r("vqrdmulh.s32", each, multiplier), addend), shift)
            for each in sums
        ]

    def limits(self, r: Routine, bits: int) -> list[Register]:
        return []

    def limited(
        self,
        r: Routine,
        value: Register,
        bits: int,
        limits: Sequence[Register],
        zero: Register | None,
    ) -> Register:
        code: Register = r("vshr.s32", value, _TOP)
        return code
