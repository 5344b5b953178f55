"""Takes sums to int8 codes in assembly, with only the steps that a layer's constants need."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.compiler.ir.fixed_point import rescale
from tensorkiln.compiler.ir.layers import Conv
from tensorkiln.compiler.kernels.assembly import Thumb2
from tensorkiln.tensors import Array


class Requantizer:
    """Reads each filter's constants from the stream of weights, unless all filters share them.

    SMMLAR(x, 2M - 2**32, x) is x * M / 2**31 rounded as the reference's first rounding is, for
    any x. The second rounding shifts by one bit too few, adds 1, and leaves the last bit to SSAT.
    """

    def __init__(self, layer: Conv) -> None:
        self._codes = layer.output
        shifts = layer.shifts
        columns = [2 * layer.multipliers - 2**32, np.maximum(-shifts - 1, 0)]
        # A factor of 0.5 or more has no second rounding: doubling first makes it exact.
        self._amplifies = bool(np.any(shifts >= 0))
        if self._amplifies:
            columns += [np.maximum(shifts, 0), shifts >= 0]
        self._constants = np.stack(columns, axis=1).astype(np.int64)
        self._shared = bool(np.all(self._constants == self._constants[0]))

    @staticmethod
    def can_handle(layer: Conv) -> bool:
        """Whether it is int8, and the value before the last shift is sure to fit a register."""
        if not layer.is_int8:
            return False
        wraps = layer.may_overflow()
        if np.any(layer.multipliers == 0) or np.any(wraps & (layer.shifts >= -1)):
            return False
        ends = [np.where(wraps, 0, sums) for sums in layer.accumulator_range()]
        return bool(np.abs(rescale(np.array(ends), layer.multipliers, layer.shifts)).max() < 2**29)

    @property
    def words(self) -> Array:
        """[filter, word]: what the stream holds."""
        return self._constants[:, :0] if self._shared else self._constants

    def load(self, asm: Thumb2, stream: str, spare: Sequence[str], is_first: bool) -> None:
        """Bring the next filter's constants into `spare`, which has four registers."""
        registers = spare[: self._constants.shape[1]]
        if not self._shared:
            for register in registers:
                asm(f"ldr {register}, [{stream}], #4")
        elif is_first:
            for register, value in zip(registers, self._constants[0].tolist(), strict=True):
                asm.set(register, value)

    def store(self, asm: Thumb2, value: str, spare: Sequence[str], place: str) -> None:
        multiplier, right, left, doubling = spare[:4]
        zero, low, high = self._codes.zero_point, self._codes.low, self._codes.high
        if self._amplifies:
            asm(f"lsl {value}, {value}, {left}")
        asm(f"smmlar {value}, {value}, {multiplier}, {value}")
        if self._amplifies:
            asm(f"lsl {value}, {value}, {doubling}")
        if low < zero:  # ties round away from zero; under ReLU no negative value survives
            asm(f"add {value}, {value}, {value}, asr #31")
        elif low == zero > -128:
            asm(f"bic {value}, {value}, {value}, asr #31")
        asm(f"asr {value}, {value}, {right}")
        asm(f"{'add' if zero >= 0 else 'sub'} {value}, {value}, #{abs(2 * zero + 1)}")
        asm(f"ssat {value}, #8, {value}, asr #1")
        for limit, beyond, needed in (
            (low, "lt", low not in (-128, zero)),
            (high, "gt", high < 127),
        ):
            if needed:
                asm(f"cmp {value}, #{limit}")
                asm(f"it {beyond}")
                asm(f"mov{beyond} {value}, #{limit}")
        asm(f"strb {value}, {place}")
