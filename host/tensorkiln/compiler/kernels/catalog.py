"""The kernels that there are for a layer on some hardware, and which of them is used."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from tensorkiln.compiler.ir.layers import Layer
from tensorkiln.compiler.ir.trained import is_updatable
from tensorkiln.compiler.ir.window_layers import Weighted
from tensorkiln.compiler.ir.windows import Axis
from tensorkiln.compiler.kernels.cost import copy_cycles
from tensorkiln.compiler.kernels.family import Family
from tensorkiln.compiler.kernels.limits import Limited, limited_afterwards, unlimited
from tensorkiln.compiler.kernels.moves import MOVES
from tensorkiln.compiler.kernels.program import Candidate
from tensorkiln.hardware import Hardware

_CYCLES_PER_SCRATCH_BYTE = 5e-6  # as a share: 2 KB of RAM have to gain 1%
_MOST_ASKED = 40


@dataclass(frozen=True)
class Catalog:
    family: Family
    hardware: Hardware
    tuned: Mapping[str, str]  # keys of candidates, by task
    # How badly a candidate suits the options, from 0 up. To ask may mean to build it.
    objection: Callable[[Layer, Candidate], float] = lambda layer, candidate: 0

    @cached_property
    def candidates(self) -> Callable[[Layer], list[Candidate]]:
        """Those of every family that the hardware can run, with the one to use first."""
        return cache(self._ranked)

    def _ranked(self, layer: Layer) -> list[Candidate]:
        if move := MOVES.get(type(layer)):
            cycles = copy_cycles(self.hardware, layer.results[0].nbytes)
            return [Candidate("moves", lambda: move(layer, self.family.mover), cycles)]
        found: dict[str, Candidate] = {}
        candidates = self._generated(layer)
        if is_updatable() and isinstance(layer, Limited):
            candidates = (limited_afterwards(c, layer) for c in self._generated(unlimited(layer)))
        for candidate in candidates:
            found.setdefault(candidate.key, candidate)  # the nearer family moves data faster
        ranked = sorted(
            found.values(),
            key=lambda c: c.cycles * (1 + c.scratch_bytes * _CYCLES_PER_SCRATCH_BYTE),
        )
        if isinstance(layer, Weighted) and (key := self.tuned.get(task_name(layer))) in found:
            # It was measured to be no slower than the first.
            ranked = [replace(found[key], cycles=ranked[0].cycles * 0.999), *ranked]
        first = self.preferred(layer, ranked)
        return [first, *(each for each in ranked if each is not first)]

    def preferred(self, layer: Layer, candidates: Sequence[Candidate]) -> Candidate:
        """The first that meets no objection, or else the one that meets the least."""
        asked, objection = candidates[:_MOST_ASKED], partial(self.objection, layer)
        return next(itertools.filterfalse(objection, asked), None) or min(asked, key=objection)

    def _generated(self, layer: Layer) -> Iterator[Candidate]:
        family: Family | None = self.family
        while family:
            if family.simd_bytes <= self.hardware.simd_bytes:
                for generate in family.generators.get(type(layer), ()):
                    yield from generate(layer, self.hardware)
            family = family.fallback


def task_name(layer: Weighted) -> str:
    """Layers of one shape are one task. Tuning files hold these names, so they must not change."""
    window = layer.window

    def spelled(axis: Axis) -> str:
        parts = {
            f"s{axis.stride}": axis.stride > 1,
            f"d{axis.dilation}": axis.dilation > 1,
            f"p{axis.padding}": axis.is_padded,
        }
        return "".join([str(axis.taps), *filter(parts.get, parts)])

    source = f"{window.batch}x{window.rows.size}x{window.columns.size}x{window.channels}"
    result = f"{window.rows.outputs}x{window.columns.outputs}x{layer.filters}"
    details = {
        f"by {spelled(window.rows)} x {spelled(window.columns)}": True,
        f"in {layer.groups} groups": layer.groups > 1,
        f"of {layer.weights.dtype}": layer.weights.dtype != layer.dtypes[0],
        f"as {layer.dtypes[1]}": layer.dtypes[1] != layer.dtypes[0],
        f"pitch {layer.pitch}": layer.pitch,
    }
    return " ".join([layer.dtypes[0], source, "to", result, *filter(details.get, details)])
