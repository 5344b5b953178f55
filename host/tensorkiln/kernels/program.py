"""A model as a list of kernel calls over buffers that have no addresses yet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.cache import digest
from tensorkiln.frontend.graph import Node
from tensorkiln.tensors import Array, TensorSpec


@dataclass(frozen=True, eq=False)
class Buffer:
    """Bytes in the arena."""

    nbytes: int
    alignment: int = 4  # kernels move int8 data by the word


@dataclass(frozen=True, eq=False)
class Parameter:
    """A constant array in flash."""

    role: str
    data: Array

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


Operand = Buffer | Parameter


@dataclass(frozen=True)
class Helper:
    """A C function that kernels reach by call_extern.

    In its source, `$self` is its own name and `$other` that of a helper it needs; `$inline` and
    `$assembly` are the qualifiers for small functions and for those written in assembly.
    """

    name: str
    source: str
    needs: tuple["Helper", ...] = ()
    stack_bytes: int = 0  # of assembly, which the C compiler cannot see

    @property
    def key(self) -> str:
        """What TIR calls it. Generated helpers may share a name."""
        return f"{self.name}.{digest(self.source)}"


@dataclass(frozen=True)
class Kernel:
    """A TIR function over flat buffers: the layer's inputs, its outputs, then `own`."""

    kind: str
    method: str  # how it works, in a few words for people
    function: Any
    own: tuple[Operand, ...] = ()  # its constants and its scratch
    helpers: tuple[Helper, ...] = ()
    multiply_adds: int = 0


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    nodes: tuple[Node, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Buffer, ...]
    reserved: tuple[Buffer, ...] = ()  # live from here on, though the kernel does not touch them

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.inputs, *self.outputs, *self.kernel.own)

    @property
    def label(self) -> str:
        return " + ".join(map(str, self.nodes)) or self.kernel.kind


@dataclass(frozen=True)
class Repeat:
    """Steps that run several times over. Repeats may nest, and inner ones are listed first."""

    steps: range
    turns: int


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    inputs: list[tuple[TensorSpec, Buffer]]
    outputs: list[tuple[TensorSpec, Buffer]]
    requirement: tuple[str, str] | None  # an #if condition that kernels rely on, and its meaning
    repeats: Sequence[Repeat] = ()
    states: Sequence[tuple[Array, Buffer]] = ()  # with their initial values

    def turns(self, step: int) -> int:
        return math.prod(repeat.turns for repeat in self.repeats if step in repeat.steps)
