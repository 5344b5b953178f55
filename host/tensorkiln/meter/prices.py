"""What an instruction costs, by the timings in Arm's manuals, with no wait states and no caches.

Where a timing depends on the data, it is the middle of its range.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Instruction:
    address: int
    mnemonic: str
    operands: str

    def is_a(self, pattern: str) -> bool:
        return bool(re.match(pattern, self.mnemonic))

    @cached_property
    def listed_words(self) -> int:
        """How many a register list such as {r4-r6, lr} or {d8-d15} moves."""
        listed = re.findall(r"([a-z]+)(\d*)(?:-[a-z](\d+))?", self.operands.partition("{")[2])
        return sum(
            (int(last) - int(first) + 1 if last else 1) * (2 if bank == "d" else 1)
            for bank, first, last in listed
        )

    @property
    def is_single_load(self) -> bool:
        return self.is_a(r"ldr(?!d)|vldr")

    @property
    def addressing(self) -> str:
        return self.operands.partition("[")[2]

    def feeds(self, operands: str) -> bool:
        return self.operands.partition(",")[0] in re.findall(r"\w+", operands)


def disassembled(listing: str) -> Iterator[Instruction]:
    """From `objdump -d --no-show-raw-insn`."""
    for address, mnemonic, operands in re.findall(r"^ *(\w+):\t(\S+)\t?([^@;\n]*)", listing, re.M):
        yield Instruction(int(address, 16), mnemonic, operands.strip())


def _cortex_m0plus(this: Instruction, _: Instruction) -> int:
    return 1 + (this.listed_words or this.is_a(r"ldr|str|bl$"))


def _transfer(this: Instruction, previous: Instruction) -> int | None:
    """On a Cortex-M3 or M4, where a load's second cycle hides under the next transfer."""
    if this.listed_words:
        return 1 + this.listed_words
    if not this.is_a(r"v?(ldr|str)"):
        return None
    if this.is_a(r"ldrd|strd") or this.operands.startswith("d"):
        return 3
    is_hidden = previous.is_single_load and not previous.feeds(this.addressing)
    is_slow = this.is_single_load or bool(re.match(r"\w+, [a-z]", this.addressing))
    return 1 + (is_slow and not is_hidden)


def _lookup(table: dict[str, int], this: Instruction) -> int:
    return next((cycles for pattern, cycles in table.items() if this.is_a(pattern)), 1)


def _cortex_m3(this: Instruction, previous: Instruction) -> int:
    table = {"[su]div": 7, "ml[as]": 2, "[su]mull": 4, "[su]mlal": 5}
    return _transfer(this, previous) or _lookup(table, this)


def _cortex_m4(this: Instruction, previous: Instruction) -> int:
    table = {"[su]div": 7, "vdiv|vsqrt": 14, "vn?ml[as]|vfn?m[as]": 3}
    sources = this.operands if this.is_a("vstr") else this.operands.partition(",")[2]
    waits = previous.is_a("v(add|sub|n?mul|n?ml|fn?m|div|sqrt|cvt)") and previous.feeds(sources)
    return (_transfer(this, previous) or _lookup(table, this)) + waits


def _helium(this: Instruction, _: Instruction) -> int:
    """A gather or a scatter counts once for every two lanes."""
    lanes = re.match(r"v(?:ldr|str)[bhwd]t?\.[a-z]?(\d+)", this.mnemonic)
    return 64 // int(lanes[1]) if lanes and "q" in this.addressing else 1


@dataclass(frozen=True)
class Timing:
    unit: str
    price: Callable[[Instruction, Instruction], int]  # given also the instruction before
    jump: int = 0  # to refill the pipeline


COUNTED = Timing("instructions", lambda *_: 1)
TIMINGS = {
    "cortex-m0plus": Timing("modelled cycles", _cortex_m0plus, jump=1),
    "cortex-m3": Timing("modelled cycles", _cortex_m3, jump=2),
    "cortex-m4": Timing("modelled cycles", _cortex_m4, jump=2),
    "cortex-m55": Timing("instructions", _helium),
}
