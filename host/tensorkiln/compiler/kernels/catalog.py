"""The kernels that there are for a layer on some hardware, and which of them is used."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

from tensorkiln.compiler.ir.layers import Layer, Weighted
from tensorkiln.compiler.ir.windows import Axis
from tensorkiln.compiler.kernels.cost import copy_cycles
from tensorkiln.compiler.kernels.family import Family
from tensorkiln.compiler.kernels.moves import MOVES
from tensorkiln.compiler.kernels.program import Candidate
from tensorkiln.hardware import Hardware

_CYCLES_PER_SCRATCH_BYTE = 5e-6  # as a share: 2 KB of RAM have to gain 1%


@dataclass(frozen=True)
class Catalog:
    family: Family
    hardware: Hardware
    tuned: Mapping[str, str]  # keys of candidates, by task

    @cached_property
    def candidates(self) -> Callable[[Layer], list[Candidate]]:
        """Those of every family that the hardware can run, with the one to use first."""
        return cache(self._ranked)

    def _ranked(self, layer: Layer) -> list[Candidate]:
        if move := MOVES.get(type(layer)):
            cycles = copy_cycles(self.hardware, layer.results[0].nbytes)
            return [Candidate("moves", lambda: move(layer, self.family.mover), cycles)]
        found: dict[str, Candidate] = {}
        for candidate in self._generated(layer):
            found.setdefault(candidate.key, candidate)  # the nearer family moves data faster
        ranked = sorted(
            found.values(),
            key=lambda c: c.cycles * (1 + c.scratch_bytes * _CYCLES_PER_SCRATCH_BYTE),
        )
        if isinstance(layer, Weighted) and (key := self.tuned.get(task_name(layer))) in found:
            # It was measured to be no slower than the first.
            return [replace(found[key], cycles=ranked[0].cycles * 0.999), *ranked]
        return ranked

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
