"""A family is the set of kernel generators for one kind of core."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.compiler.ir.layers import Layer
from tensorkiln.compiler.kernels.loops.copiers import Copier
from tensorkiln.compiler.kernels.program import Candidate, Kernel
from tensorkiln.compiler.kernels.selection.estimates import estimated
from tensorkiln.machine import Machine

# A generator has no candidates for a layer that is not its kind.
Generator = Callable[[Any, Machine], Iterable[Candidate]]


def only(key: str, build: Callable[[Any], Kernel]) -> Generator:
    """For a kernel that has no choices to make."""
    return lambda layer, machine: [estimated(key, lambda: build(layer), machine)]


@dataclass(frozen=True, eq=False)
class Family:
    generators: Mapping[type[Layer], Sequence[Generator]]
    fallback: "Family | None" = None
    requirement: tuple[str, str] | None = None  # see Program
    copier: Copier = field(default_factory=Copier)
    simd_bytes: int = 0  # that its generators need
