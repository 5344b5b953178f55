"""The few instructions that the scalar tile needs, in three instruction sets."""

import itertools
import re
from abc import ABC, abstractmethod
from typing import ClassVar

from tensorkiln.compiler.kernels.assembly import Assembly, Thumb2

LANES, MIDDLE = 0x00FF00FF, 0x00800080
# The slots of a routine's frame.
COLUMNS, SUMS, BLOCKS, END = range(4)


class InstructionSet(ABC):
    """A routine under way. It starts with its arguments in `patches`, `weights` and the frame."""

    condition: ClassVar[str]  # for the preprocessor
    patches: ClassVar[str]
    weights: ClassVar[str]
    temporaries: ClassVar[tuple[str, ...]]  # the first five are the tile's; the rest hold sums
    registers: ClassVar[int]  # in all
    reach: ClassVar[int]  # of a load, in bytes
    asm: Assembly

    @abstractmethod
    def load(self, register: str, base: str, offset: int) -> None: ...

    @abstractmethod
    def store(self, register: str, base: str, offset: int, spare: str) -> None: ...

    @abstractmethod
    def add(self, register: str, value: int) -> None: ...

    def next_word(self, register: str, offset: int) -> int:
        """Loads the word at `offset` from `weights`, and returns the next one's offset."""
        self.load(register, self.weights, offset)
        return offset + 4

    @abstractmethod
    def unpack(self, even: str, word: str) -> None:
        """Bytes 0 and 2 go to the lanes of `even`, and 1 and 3 to those of `word`, less 128."""

    @abstractmethod
    def product(self, total: str, a: str, b: str, into: str, is_first: bool) -> None:
        """Adds the upper half of a * b to `total`. `into` is spare, and may be `a` or `b`."""

    @abstractmethod
    def branch_unless_equal(self, register: str, other: str | None, label: str) -> None:
        """None stands for zero."""


class _Arm(InstructionSet):
    patches, weights = "r0", "r1"

    def load(self, register: str, base: str, offset: int) -> None:
        self.asm(f"ldr {register}, [{base}, #{offset}]")


class CortexM3(_Arm):
    condition = "defined(__thumb2__)"
    temporaries = Thumb2.REGISTERS[2:]
    registers = 13
    reach = 4096

    def __init__(self) -> None:
        self.asm: Thumb2 = Thumb2()
        self.asm.push(["r0", "r2", "r3", "r4"], "patches, sums, blocks, and a free slot")

    def store(self, register: str, base: str, offset: int, spare: str) -> None:
        self.asm(f"str {register}, [{base}, #{offset}]")

    def add(self, register: str, value: int) -> None:
        self.asm.add(register, value)

    def unpack(self, even: str, word: str) -> None:
        self.asm(f"and {even}, {word}, #{LANES:#x}")
        self.asm(f"sub {word}, {word}, {even}")
        self.asm(f"sub {even}, {even}, #{MIDDLE:#x}")
        self.asm(f"lsrs {word}, {word}, #8")
        self.asm(f"sub {word}, {word}, #{MIDDLE:#x}")

    def product(self, total: str, a: str, b: str, into: str, is_first: bool) -> None:
        self.asm(f"mul {into}, {a}, {b}")
        self.asm(
            f"asr {total}, {into}, #16" if is_first else f"add {total}, {total}, {into}, asr #16"
        )

    def branch_unless_equal(self, register: str, other: str | None, label: str) -> None:
        self.asm(f"cmp {register}, {other or '#0'}")
        self.asm(f"bne {label}")


class _Thumb1(Assembly):
    def __init__(self) -> None:
        super().__init__()
        self(".syntax unified")
        self("push {r4-r7, lr}")
        for low, high in self._high():
            self(f"mov {low}, {high}")
        self("push {r4-r6}")
        self("push {r0, r2-r4}", "patches, sums, blocks, and a free slot")

    def leave(self) -> None:
        self("add sp, #16")
        self("pop {r4-r6}")
        for low, high in self._high():
            self(f"mov {high}, {low}")
        self("pop {r4-r7, pc}")

    @staticmethod
    def _high() -> list[tuple[str, str]]:
        return [("r4", "r8"), ("r5", "r10"), ("r6", "r11")]


class CortexM0(_Arm):
    """Only additions and moves reach the upper registers, so those hold the sums."""

    condition = "defined(__thumb__)"
    # r5 stands in for a second word of the patches, which the tile then goes without.
    temporaries = ("r2", "r3", "r4", "r5", "r5", "r8", "r10", "r11", "r12", "lr")
    registers = 13
    reach = 128
    _lanes, _middle = "r6", "r7"

    def __init__(self) -> None:
        self.asm = _Thumb1()
        for register, byte in ((self._lanes, 0xFF), (self._middle, 0x80)):
            self.asm(f"movs {register}, #{byte}")
            self.asm(f"lsls {register}, #16")
            self.asm(f"adds {register}, #{byte}")

    def store(self, register: str, base: str, offset: int, spare: str) -> None:
        if register in self.temporaries[5:]:
            self.asm(f"mov {spare}, {register}")
            register = spare
        self.asm(f"str {register}, [{base}, #{offset}]")

    def add(self, register: str, value: int) -> None:
        if abs(value) > 255:
            spare = self.temporaries[3]
            digits = value.to_bytes((value.bit_length() + 7) // 8, "big")
            self.asm(f"movs {spare}, #{digits[0]}")
            for digit in digits[1:]:
                self.asm(f"lsls {spare}, #8")
                self.asm(f"adds {spare}, #{digit}")
            self.asm(f"adds {register}, {spare}")
        elif value:
            self.asm(f"{'adds' if value > 0 else 'subs'} {register}, #{abs(value)}")

    def next_word(self, register: str, offset: int) -> int:
        self.asm(f"ldm {self.weights}!, {{{register}}}")
        return 0

    def unpack(self, even: str, word: str) -> None:
        self.asm(f"movs {even}, {word}")
        self.asm(f"lsrs {word}, #8")
        for register in (even, word):
            self.asm(f"ands {register}, {self._lanes}")
            self.asm(f"subs {register}, {self._middle}")

    def product(self, total: str, a: str, b: str, into: str, is_first: bool) -> None:
        if into not in (a, b):
            self.asm(f"movs {into}, {a}")
        self.asm(f"muls {into}, {a if into == b else b}, {into}")
        self.asm(f"asrs {into}, #16")
        self.asm(f"{'mov' if is_first else 'add'} {total}, {into}")

    def branch_unless_equal(self, register: str, other: str | None, label: str) -> None:
        self.asm(f"cmp {register}, {other or '#0'}")
        self.asm("beq 9f", "a conditional branch does not reach far")
        self.asm(f"b {label}")
        self.asm("9:")


class _RiscV(Assembly):
    """Saves the registers that the routine turns out to use."""

    ARGUMENTS = ("a0", "a1", "a2", "a3")

    def leave(self) -> None:
        words = set(re.findall(r"\b(?:s\d+|ra)\b", " ".join(text for text, _ in self.lines)))
        saved = dict(zip(sorted(words), itertools.count(16, 4)))
        frame = -(-(16 + 4 * len(saved)) // 16) * 16
        entry = [f"sw {register}, {offset}(sp)" for register, offset in saved.items()]
        self.lines[:0] = [(text, "") for text in (f"addi sp, sp, -{frame}", *entry)]
        for register, offset in saved.items():
            self(f"lw {register}, {offset}(sp)")
        self(f"addi sp, sp, {frame}")
        self("ret")


class Rv32(InstructionSet):
    condition = "defined(__riscv_mul) && __riscv_xlen == 32 && !defined(__riscv_32e)"
    patches, weights = "a0", "a1"
    temporaries = (
        *("a2", "a3", "a4", "a5", "a6", "a7"),
        *(f"t{number}" for number in range(2, 7)),
        *(f"s{number}" for number in range(12)),
        "ra",
    )
    registers = 28
    reach = 2048
    _lanes, _middle = "t0", "t1"

    def __init__(self) -> None:
        self.asm = _RiscV()
        for register, slot in (("a0", COLUMNS), ("a2", SUMS), ("a3", BLOCKS)):
            self.store(register, "sp", 4 * slot, register)
        self.asm(f"li {self._lanes}, {LANES:#x}")
        self.asm(f"li {self._middle}, {MIDDLE:#x}")

    def load(self, register: str, base: str, offset: int) -> None:
        self.asm(f"lw {register}, {offset}({base})")

    def store(self, register: str, base: str, offset: int, spare: str) -> None:
        self.asm(f"sw {register}, {offset}({base})")

    def add(self, register: str, value: int) -> None:
        if abs(value) >= self.reach:
            self.asm(f"li {self.temporaries[3]}, {value}")
            self.asm(f"add {register}, {register}, {self.temporaries[3]}")
        elif value:
            self.asm(f"addi {register}, {register}, {value}")

    def unpack(self, even: str, word: str) -> None:
        self.asm(f"and {even}, {word}, {self._lanes}")
        self.asm(f"srli {word}, {word}, 8")
        self.asm(f"and {word}, {word}, {self._lanes}")
        for register in (even, word):
            self.asm(f"sub {register}, {register}, {self._middle}")

    def product(self, total: str, a: str, b: str, into: str, is_first: bool) -> None:
        self.asm(f"mul {into}, {a}, {b}")
        self.asm(f"srai {total if is_first else into}, {into}, 16")
        if not is_first:
            self.asm(f"add {total}, {total}, {into}")

    def branch_unless_equal(self, register: str, other: str | None, label: str) -> None:
        if other:
            self.asm(f"bne {register}, {other}, {label}")
        else:  # around a whole block, which may be beyond a branch's reach
            self.asm(f"beqz {register}, 9f")
            self.asm(f"j {label}")
            self.asm("9:")
