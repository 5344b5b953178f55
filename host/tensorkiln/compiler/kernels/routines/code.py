"""A routine's code: blocks of instructions, and loops around them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkiln.compiler.kernels.program import Argument


@dataclass(eq=False, slots=True)
class Register:
    """A virtual one. It may be written more than once, as a sum or a pointer is."""

    allowed: frozenset[str]  # the real registers that all its instructions can name
    c_type: str
    argument: int | None = None  # the one whose memory it points into
    prefers_low: bool = False  # since many instructions are shorter with one of the first few
    group: tuple["Register", ...] = ()  # with which it must lie in ascending order


class Address(NamedTuple):
    base: Register
    offset: int = 0
    moves: str = ""  # "before" or "after" the access, if the offset is added to the base


@dataclass(frozen=True, eq=False)
class Opcode:
    """Its `signature` has a word for each operand: a class of registers, which is read unless `=`
    (written), `&` (written early) or `+` (both) comes first; `*` after it for a list of them; `@`
    before it for an address; or `#` for a constant. `assembly` and `c` are templates for those."""

    assembly: str
    signature: str
    c: str = ""
    narrow: str = ""  # the same, setting the flags, for which there may be a shorter encoding
    is_last: bool = False  # it stays behind all that comes before it in its block
    roles: tuple[tuple[str, str], ...] = field(init=False)

    def __post_init__(self) -> None:
        words = self.signature.split()
        roles = [(w[0], w[1:]) if w[0] in "=&+@#" else ("", w) for w in words]
        object.__setattr__(self, "roles", tuple(roles))


class Instruction:
    __slots__ = ("address", "opcode", "operands", "reads", "writes")

    def __init__(self, opcode: Opcode, operands: Sequence[Any]) -> None:
        self.opcode, self.operands = opcode, operands
        self.address: Address | None = None
        self.reads: list[Register] = []
        self.writes: list[Register] = []
        for (role, _), operand in zip(opcode.roles, operands, strict=True):
            if role == "@":
                self.address = operand
                self.reads.append(operand.base)
                if operand.moves:
                    self.writes.append(operand.base)
            elif role != "#":
                registers = operand if type(operand) is list else (operand,)
                if role in ("", "+"):
                    self.reads += registers
                if role:
                    self.writes += registers

    @property
    def is_store(self) -> bool:
        return self.address is not None and not self.opcode.roles[0][0]

    def renamed(self, old: Register, new: Register) -> "Instruction":
        def of(operand: Any) -> Any:
            if isinstance(operand, Address):
                return operand._replace(base=of(operand.base))
            return (
                list(map(of, operand))
                if type(operand) is list
                else new
                if operand is old
                else operand
            )

        return Instruction(self.opcode, list(map(of, self.operands)))


Block = list[Instruction]


@dataclass(frozen=True)
class Count:
    """Turns that the caller gives: one for each `step` in an argument, or part of one."""

    register: Register
    argument: int
    step: int = 1

    def __call__(self, arguments: Sequence[Argument]) -> float:
        return arguments[self.argument].value / self.step


@dataclass(frozen=True, eq=False)
class Loop:
    turns: int | Count
    body: list["Block | Loop"]  # which starts and ends with a block
    pointer: Register | None = (
        None  # one that moves by `stride` in each turn, in place of a counter
    )
    stride: int = 0
    is_in_hardware: bool = False


Code = list[Block | Loop]


def blocks_of(code: Code, runs: float = 1) -> Iterator[tuple[Block, float]]:
    """With roughly how often each runs."""
    for part in code:
        if isinstance(part, Loop):
            yield from blocks_of(
                part.body, runs * (part.turns if isinstance(part.turns, int) else 4)
            )
        else:
            yield part, runs
