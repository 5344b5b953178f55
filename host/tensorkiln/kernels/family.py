"""A family is the set of kernel generators for one kind of core."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.frontend.layers import Layer
from tensorkiln.kernels.movers import Mover
from tensorkiln.kernels.moves import MOVES
from tensorkiln.kernels.program import Candidate, Kernel

# A generator has no candidates for a layer that is not its kind.
Generator = Callable[[Any], Iterable[Candidate]]

_CYCLES_PER_SCRATCH_BYTE = 5e-6  # as a share: 2 KB of RAM have to gain 1%


def only(build: Callable[[Any], Kernel]) -> Generator:
    """For a kernel that has no choices to make."""
    return lambda layer: [Candidate("portable", lambda: build(layer))]


@dataclass(frozen=True)
class Family:
    generators: Mapping[type[Layer], Sequence[Generator]]  # in the order of preference
    fallback: "Family | None" = None
    requirement: tuple[str, str] | None = None  # see Program
    mover: Mover = field(default_factory=Mover)

    def candidates(self, layer: Layer) -> list[Candidate]:
        """Those of the first generator that has any, with the default first."""
        if move := MOVES.get(type(layer)):
            return [Candidate("moves", lambda: move(layer, self.mover))]
        for generate in self.generators.get(type(layer), ()):
            if found := list(generate(layer)):
                return sorted(
                    found, key=lambda c: c.cycles * (1 + c.scratch_bytes * _CYCLES_PER_SCRATCH_BYTE)
                )
        assert self.fallback, f"no kernel for {layer.kind}"
        return self.fallback.candidates(layer)
