"""Prints a routine as C, in the order in which it was written."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tensorkiln.compiler.kernels.routines.code import (
    Address,
    Code,
    Count,
    Instruction,
    Loop,
    Register,
    blocks_of,
)
from tensorkiln.compiler.kernels.routines.instruction_sets import POINTER, STACK

_PREFIXES = {POINTER: "p", "float": "f", "$vector": "v"}


def c_body(
    code: Code, incoming: Sequence[Register], parameters: Sequence[str], array_bytes: int
) -> list[str]:
    printer = _Printer()
    printer.names[STACK] = "(uint8_t *)array"
    for register, text in zip(incoming, parameters, strict=True):
        printer.names[register] = f"({register.c_type}){text.split()[-1].lstrip('*')}"
    blocks = Counter(
        each
        for block, _ in blocks_of(code)
        for each in {r: 0 for i in block for r in (*i.reads, *i.writes)}
    )
    shared = [each for each, count in blocks.items() if count > 1 and each not in printer.names]
    declarations = [f"uint32_t array[{array_bytes // 4}];"] * bool(array_bytes)
    return [*declarations, *(f"{printer.declared(each)};" for each in shared), *printer.lines(code)]


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Register, str] = {}

    def declared(self, register: Register) -> str:
        self.names[register] = f"{_PREFIXES.get(register.c_type, 'x')}{len(self.names)}"
        return f"{register.c_type}{' ' * (register.c_type != POINTER)}{self.names[register]}"

    def lines(self, code: Code, depth: int = 0) -> Iterator[str]:
        for part in code:
            if not isinstance(part, Loop):
                yield from (line for each in part for line in self._statements(each))
                continue
            yield from (
                f"{self._head(part, depth)} {{",
                *(f"    {line}" for line in self.lines(part.body, depth + 1)),
            )
            yield (
                f"}} while ((int32_t)({self.names[part.turns.register]} -= {part.turns.step}) > 0);"
                if isinstance(part.turns, Count)
                else "}"
            )

    def _head(self, loop: Loop, depth: int) -> str:
        turn = f"turn{depth}"
        return (
            "do"
            if isinstance(loop.turns, Count)
            else f"for (int32_t {turn} = {loop.turns}; {turn}; {turn}--)"
        )

    def _statements(self, instruction: Instruction) -> Iterator[str]:
        (first, *others), address = instruction.operands, instruction.address
        if address and address.moves == "before":
            yield f"{self.names[address.base]} += {address.offset};"
        for index, each in enumerate(first if type(first) is list else [first]):
            operands = [self._operand(other, 4 * index) for other in others]
            target = self.names[each] if each in self.names else self.declared(each)
            own = operands[min(index, len(operands) - 1)] if operands else ""
            yield instruction.opcode.c.format(target, *operands, each=own) + ";"
        if address and address.moves == "after":
            yield f"{self.names[address.base]} += {address.offset};"

    def _operand(self, operand: Any, further: int) -> Any:
        if isinstance(operand, Address):
            offset = further + (0 if operand.moves else operand.offset)
            return self.names[operand.base] + (
                f" {'+-'[offset < 0]} {abs(offset)}" if offset else ""
            )
        return self.names[operand] if isinstance(operand, Register) else operand
