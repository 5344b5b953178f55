"""Builds a routine in assembly, as a naked C function.

The compiler allocates no registers in it, so its speed and its correctness do not depend on the
optimization level or on a frame pointer. None touches r9, which an Arm platform may reserve.
"""

import contextlib
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.compiler.kernels.program import Argument, Helper
from tensorkiln.machine import Cost, Machine
from tensorkiln.machine.listings import Loop


@dataclass(frozen=True)
class CFallback:
    """The routine in C, for builds in which `condition` says that its instructions are missing."""

    condition: str
    body: str
    needs: tuple[Helper, ...] = ()


Turns = int | Callable[[Sequence[Argument]], float]  # of a loop, perhaps by the routine's arguments


class Assembly:
    ARGUMENTS: Sequence[str] = ("r0", "r1", "r2", "r3")

    def __init__(self) -> None:
        self.lines: list[tuple[str, str]] = []
        self._loops: dict[str, Turns] = {}  # by label

    def __call__(self, instruction: str, remark: str = "") -> None:
        self.lines.append((instruction, remark))

    def leave(self) -> None:
        raise NotImplementedError

    def label(self, turns: Turns) -> str:
        """Begins a loop, and returns what the branch at its end calls this place."""
        number = str(len(self._loops) + 1)
        self._loops[number] = turns
        self(f"{number}:")
        return f"{number}b"

    def cost(self, machine: Machine, arguments: Sequence[Argument]) -> Cost:
        """Of a call. A pointer to constants is taken to stay in the register in which it came."""
        bodies: list[list[str | Loop]] = [[]]
        ends = {text.rpartition(" ")[2][:-1] for text, _ in self.lines if text[-1] == "b"}
        labels: list[str] = []
        for text, _ in self.lines:
            if text[-1] == ":":
                if text[:-1] in ends:
                    labels.append(text[:-1])
                    bodies.append([])
                continue
            bodies[-1].append(text)
            if labels and text.endswith(f" {labels[-1]}b"):
                turns, body = self._loops[labels.pop()], bodies.pop()
                bodies[-1].append(Loop(turns(arguments) if callable(turns) else turns, body))
        pairs = zip(self.ARGUMENTS, arguments, strict=False)
        flash = [register for register, argument in pairs if argument.points_to_flash]
        return machine.prices["call"] + machine.cost(bodies[0], flash)

    def routine(
        self, name: str, purpose: str, parameters: Sequence[str], fallback: CFallback | None = None
    ) -> Helper:
        self.leave()
        body = [
            f'        "{text}\\n"'.ljust(48) + f"/* {remark} */"
            if remark
            else f'        "{text}\\n"'
            for text, remark in self.lines
        ]
        signature = ",\n    ".join(f"{parameter} $unused" for parameter in parameters)
        lines = [
            f"$assembly void $self(\n    {signature}) {{",
            "    __asm__(",
            *body,
            "    );",
            "}",
        ]
        if fallback:
            head = "static void $self(\n    " + ",\n    ".join(parameters) + ") {"
            in_c = [
                "#define ${NAME}_FALLS_BACK_TO_C",
                head,
                textwrap.indent(fallback.body, "    "),
                "}",
            ]
            lines = [f"#if {fallback.condition}", *lines, "#else", *in_c, "#endif"]
        source = "\n".join([f"/* {purpose} */", *lines])
        return Helper(name, source, fallback.needs if fallback else (), self.cost)


class Thumb2(Assembly):
    REGISTERS = ("r0", "r1", "r2", "r3", "r4", "r5", "r6", "r7", "r8", "r10", "r11", "r12", "lr")
    MAX_OFFSET = 4095  # of a load or a store
    SAVED_BYTES, SAVED_FLOAT_BYTES = 32, 64
    _SAVED = "r4-r8, r10, r11"

    def __init__(self, *, float_registers: bool = False) -> None:
        super().__init__()
        self._floats, self._pushed = float_registers, 0
        self(f"push {{{self._SAVED}, lr}}")
        if float_registers:
            self("vpush {d8-d15}")

    def leave(self) -> None:
        if self._pushed:
            self(f"add sp, #{self._pushed}")
        if self._floats:
            self("vpop {d8-d15}")
        self(f"pop {{{self._SAVED}, pc}}")

    def push(self, registers: Sequence[str], remark: str = "") -> None:
        """They stay on the stack until the routine returns."""
        self(f"push {{{', '.join(registers)}}}", remark)
        self._pushed += 4 * len(registers)

    def reserve(self, nbytes: int) -> None:
        """Room on the stack, until the routine returns."""
        self(f"sub sp, #{nbytes}")
        self._pushed += nbytes

    def set(self, register: str, value: int) -> None:
        value &= 0xFFFFFFFF
        self(f"movw {register}, #{value & 0xFFFF}")
        if value >> 16:
            self(f"movt {register}, #{value >> 16}")

    def add(self, register: str, value: int, source: str | None = None) -> None:
        """Any constant, in as many steps as it takes: there may be no register to hold it."""
        source, size = source or register, abs(value)
        for mask in (0xFFF, 0xFF000, 0xFF00000):
            if size & mask or source != register:
                self(f"{'sub' if value < 0 else 'add'} {register}, {source}, #{size & mask}")
                source = register

    def load(self, register: str, base: str, offset: int) -> None:
        if -255 <= offset <= self.MAX_OFFSET:
            self(f"ldr {register}, [{base}, #{offset}]")
        else:
            self.set(register, offset)
            self(f"ldr {register}, [{base}, {register}]")

    @contextlib.contextmanager
    def repeat(self, counter: str, times: int) -> Iterator[None]:
        if times == 1:
            yield
            return
        self.set(counter, times)
        top = self.label(times)
        yield
        self(f"subs {counter}, #1")
        self(f"bne {top}")


class Cursor:
    """A pointer in a register, which moves only when an access is beyond its reach."""

    def __init__(self, asm: Thumb2, register: str, reach: range, position: int = 0) -> None:
        self._asm, self.register, self._reach, self.position = asm, register, reach, position
        self.read = 0  # the bytes that `next_word` has given

    def at(self, offset: int) -> str:
        """The operand for this offset from where the pointer started."""
        if offset - self.position not in self._reach:
            self.move(offset - self._reach[0])
        return f"[{self.register}, #{offset - self.position}]"

    def next_word(self) -> str:
        """At a fixed offset: loads that move the same pointer do not overlap in the pipeline."""
        self.read += 4
        return self.at(self.read - 4)

    def load(self, register: str, offset: int, moves: bool = False) -> None:
        """If it `moves`, the pointer is left at that offset."""
        is_near = moves and 0 < offset - self.position <= 255
        self._asm(f"ldr {register}, {self.at(offset)}{'!' if is_near else ''}")
        if is_near:
            self.position = offset
        elif moves:
            self.move(offset)

    def move(self, position: int) -> None:
        self._asm.add(self.register, position - self.position)
        self.position = position

    @contextlib.contextmanager
    def until(self, distance: int, turns: int, spare: str, slot: str) -> Iterator[None]:
        """A loop with no counter, which ends when the pointer has moved so far."""
        self._asm.add(spare, distance, self.register)
        self._asm(f"str {spare}, {slot}")
        top = self._asm.label(turns)
        yield
        self._asm(f"ldr {spare}, {slot}")
        self._asm(f"cmp {spare}, {self.register}")
        self._asm(f"bne {top}")

    @contextlib.contextmanager
    def advancing(self, step: int) -> Iterator[None]:
        """Around a loop's body, after which offsets count from `step` further on."""
        start = self.position
        yield
        self.move(start + step)
        self.position = start
