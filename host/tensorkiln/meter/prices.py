"""What an instruction costs, by the timings in Arm's manuals.

Where a timing depends on the data, it is the middle of its range. What depends on an address, such
as the wait for flash, is left to the plugin.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.cpus import Cpu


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

    @property
    def moved_base(self) -> str | None:
        """The register to which a load or a store writes its address back."""
        found = re.match(r"(\w+)(?:\], |.*\]!)", self.addressing)
        return found[1] if found else None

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
    is_slow = this.is_single_load or bool(re.match(r"\w+, [a-z]", this.addressing))
    return 1 + (is_slow and not _is_pipelined(this, previous))


def _is_pipelined(this: Instruction, previous: Instruction) -> bool:
    return previous.is_single_load and not previous.feeds(this.addressing)


def is_pipelined_load(this: Instruction, previous: Instruction) -> bool:
    return this.is_single_load and this.operands[0] != "d" and _is_pipelined(this, previous)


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
    pipelines_loads: bool = False

    @property
    def counts_cycles(self) -> bool:
        return self.unit != "instructions"


_PIPELINES = {
    "two stages": Timing("modelled cycles", _cortex_m0plus, jump=1),
    "three stages": Timing("modelled cycles", _cortex_m3, jump=2, pipelines_loads=True),
    "three stages with DSP": Timing("modelled cycles", _cortex_m4, jump=2, pipelines_loads=True),
}


def timing_of(cpu: Cpu) -> Timing:
    """A core with no model of its pipeline has its instructions counted."""
    if cpu.pipeline:
        return _PIPELINES[cpu.pipeline]
    return Timing("instructions", _helium if cpu.has_helium else lambda *_: 1)
