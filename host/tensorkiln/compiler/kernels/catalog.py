"""The kernels that there are for a layer on some hardware, and which of them is used."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tensorkiln.compiler.importers.layers import Axis, Layer, Weighted
from tensorkiln.compiler.kernels.family import Family
from tensorkiln.compiler.kernels.moves import MOVES
from tensorkiln.compiler.kernels.program import Candidate
from tensorkiln.hardware import Hardware

_CYCLES_PER_SCRATCH_BYTE = 5e-6  # as a share: 2 KB of RAM have to gain 1%


@dataclass(frozen=True)
class Catalog:
    family: Family
    hardware: Hardware
    tuned: Mapping[str, str]  # schedules, by task

    def candidates(self, layer: Layer) -> list[Candidate]:
        """Those of the first generator that has any, with the one to use first."""
        if move := MOVES.get(type(layer)):
            return [Candidate("moves", lambda: move(layer, self.family.mover))]
        usual = next(self._generated(layer))
        if isinstance(layer, Weighted) and (schedule := self.tuned.get(task_name(layer))):
            for candidate in self.search_space(layer):
                if candidate.schedule == schedule:  # it was measured to be no slower
                    return [replace(candidate, cycles=usual[0].cycles * 0.999), *usual]
        return usual

    def search_space(self, layer: Layer) -> list[Candidate]:
        """Those of every family that the hardware can run."""
        every = [candidate for found in self._generated(layer) for candidate in found]
        return list({candidate.schedule: candidate for candidate in reversed(every)}.values())[::-1]

    def _generated(self, layer: Layer) -> Iterator[list[Candidate]]:
        family: Family | None = self.family
        while family:
            is_usable = family.simd_bytes <= self.hardware.simd_bytes
            for generate in family.generators.get(type(layer), ()) if is_usable else ():
                if found := list(generate(layer, self.hardware)):
                    yield sorted(
                        found,
                        key=lambda c: c.cycles * (1 + c.scratch_bytes * _CYCLES_PER_SCRATCH_BYTE),
                    )
            family = family.fallback


def task_name(layer: Weighted) -> str:
    """Layers of one shape are one task. Tuning files hold these names, so they must not change."""
    window = layer.window

    def spelled(axis: Axis) -> str:
        spacing = f"s{axis.stride}" * (axis.stride > 1) + f"d{axis.dilation}" * (axis.dilation > 1)
        return f"{axis.taps}{spacing}" + f"p{axis.padding}" * axis.is_padded

    source = f"{window.batch}x{window.rows.size}x{window.columns.size}x{window.channels}"
    result = f"{window.rows.outputs}x{window.columns.outputs}x{layer.filters}"
    details = {
        f"by {spelled(window.rows)} x {spelled(window.columns)}": True,
        f"in {layer.groups} groups": layer.groups > 1,
        f"of {layer.weights.dtype}": layer.weights.dtype != layer.dtypes[0],
        f"as {layer.dtypes[1]}": layer.dtypes[1] != layer.dtypes[0],
        "planar": layer.is_planar,
        f"pitch {layer.pitch}": layer.pitch,
    }
    return " ".join([layer.dtypes[0], source, "to", result, *(d for d in details if details[d])])
