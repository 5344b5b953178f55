"""The two steps of the scalar tile, which differ with the instruction set."""

from abc import ABC, abstractmethod
from typing import ClassVar

from tensorkiln.compiler.kernels.routines import Address, Cursor, Register, Routine
from tensorkiln.compiler.kernels.routines.instruction_sets import InstructionSet
from tensorkiln.compiler.kernels.routines.instruction_sets.riscv import RV32
from tensorkiln.compiler.kernels.routines.instruction_sets.thumb import THUMB1, THUMB2

_LANES, _MIDDLE = 0x00FF00FF, 0x00800080


class Products(ABC):
    instruction_set: ClassVar[InstructionSet]
    free: ClassVar[int]  # registers for operands and sums
    words: ClassVar[int] = 32  # of the patches, that can be in registers together
    sum_class: ClassVar[str] = "r"

    def __init__(self, r: Routine) -> None:
        self.r = r

    def next_word(self, weights: Cursor) -> Register:
        return weights.next_word()

    def store(self, total: Register, place: Address) -> None:
        self.r("str", total, place)

    @abstractmethod
    def unpack(self, word: Register) -> tuple[Register, Register]:
        """Bytes 0 and 2 as the lanes of one word, and 1 and 3 as those of another, less 128."""

    @abstractmethod
    def add(self, total: Register, a: Register, b: Register, is_first: bool) -> None:
        """The upper half of a * b. Give as `a` the one that is not needed again."""


class Thumb2Products(Products):
    instruction_set, free = THUMB2, 11

    def unpack(self, word: Register) -> tuple[Register, Register]:
        r = self.r
        odd = r("sub", word, even := r("and #", word, _LANES))
        return r("sub #", even, _MIDDLE), r("sub #", r("lsr #", odd, 8), _MIDDLE)

    def add(self, total: Register, a: Register, b: Register, is_first: bool) -> None:
        product = self.r("mul", a, b)
        self.r(*(("asr #", product) if is_first else ("add asr", total, product)), 16, to=total)


class Thumb1Products(Products):
    """Only additions and moves reach the upper registers, so those hold the sums."""

    instruction_set, free, words, sum_class = THUMB1, 10, 1, "h"

    def __init__(self, r: Routine) -> None:
        self.r, self._lanes, self._middle = r, r.constant(_LANES), r.constant(_MIDDLE)

    def next_word(self, weights: Cursor) -> Register:
        word: Register = self.r(
            "ldm", Address(weights.register, 4, "after"), to=[self.r.register("l")]
        )[0]
        return word

    def store(self, total: Register, place: Address) -> None:
        super().store(self.r.copy(total), place)

    def unpack(self, word: Register) -> tuple[Register, Register]:
        halves = self.r.copy(word), self.r("lsr #", word, 8)
        for each in halves:
            self.r("sub", self.r("and", each, self._lanes), self._middle)
        return halves

    def add(self, total: Register, a: Register, b: Register, is_first: bool) -> None:
        half = self.r("asr #", self.r("mul", self.r.copy(a), b), 16)
        self.r("mov", half, to=total) if is_first else self.r("add", total, half)


class Rv32Products(Products):
    instruction_set, free = RV32, 24

    def __init__(self, r: Routine) -> None:
        self.r, self._lanes, self._middle = r, r.register(), r.register()
        r("li", _LANES, to=self._lanes)
        r("li", _MIDDLE, to=self._middle)

    def unpack(self, word: Register) -> tuple[Register, Register]:
        r = self.r
        even, odd = r("and", word, self._lanes), r("and", r("lsr #", word, 8), self._lanes)
        return r("sub", even, self._middle), r("sub", odd, self._middle)

    def add(self, total: Register, a: Register, b: Register, is_first: bool) -> None:
        half = self.r("asr #", self.r("mul", a, b), 16, to=total if is_first else None)
        if not is_first:
            self.r("add", total, half, to=total)
