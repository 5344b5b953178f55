"""Reads what `objdump -d` prints."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.machine.instructions import Instruction, parse

_LINE = re.compile(r"^ *(\w+):\t([0-9a-f ]+)\t(\S+)\t?([^@;\n]*)", re.M)


@dataclass(frozen=True)
class Line:
    address: int
    size: int
    mnemonic: str
    operands: str

    @cached_property
    def instruction(self) -> Instruction:
        return parse(f"{self.mnemonic} {self.operands}", self.size)

    def is_a(self, pattern: str) -> bool:
        return bool(re.match(pattern, self.mnemonic))


def disassembled(listing: str) -> Iterator[Line]:
    for address, digits, mnemonic, operands in _LINE.findall(listing):
        yield Line(int(address, 16), len(digits.replace(" ", "")) // 2, mnemonic, operands.strip())
