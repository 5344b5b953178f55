"""Kernels for a model that runs in steps: no call of a routine should exceed a budget."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from tensorkiln.compiler.ir.layers import Layer
from tensorkiln.compiler.ir.window_layers import Weighted
from tensorkiln.compiler.kernels.program import Candidate, Part, Program, Repeat, Step, Unit
from tensorkiln.compiler.kernels.selection.catalog import Catalog
from tensorkiln.compiler.kernels.slicing.effort import Effort

_LEEWAY = 1.4  # budgets that a call may take before a slower kernel is preferred


class ShortCalls:
    def __init__(self, catalog: Catalog, budget: float) -> None:
        self._given, self._budget = catalog, budget
        self.catalog = replace(catalog, penalty=self._penalty)

    def program(self, program: Program) -> Program:
        return replace(program, units=list(self._units(program.units)))

    def _penalty(self, layer: Layer, candidate: Candidate) -> float:
        return self._given.penalty(layer, candidate) + max(self._length(candidate) - _LEEWAY, 0)

    def _length(self, candidate: Candidate) -> float:
        """Of its calls, in budgets."""
        if candidate.cycles <= self._budget:
            return 0
        return Effort.of(candidate, self._given.machine).routine_cycles / self._budget

    def _units(self, units: Sequence[Unit]) -> Iterator[Unit]:
        for unit in units:
            if isinstance(unit, Repeat):
                yield replace(unit, body=list(self._units(unit.body)))
            elif not unit.layer or self._length(unit.candidate) <= 1:
                yield unit
            elif isinstance(unit.layer, Weighted) and unit.layer.groups == 1:
                yield from self._by_filters(unit, unit.layer)
            else:
                yield replace(unit, candidate=self.catalog.best(unit.layer))

    def _by_filters(self, step: Step, layer: Weighted) -> Iterator[Step]:
        """In passes of one size. The filters that are left over get a step of their own."""
        size, pieces, candidate = layer.filters, [layer], step.candidate
        while size > 2 and (length := self._length(candidate)) > 1:
            size = _pass_size(layer.filters, int(size / max(length, 1.5)))
            passes, rest = divmod(layer.filters, size)
            pieces = [replace(_filters(layer, slice(passes * size)), passes=passes)]
            pieces += [_filters(layer, slice(-rest, None))] if rest else []
            candidate = self._given.best(pieces[0])
        whole, start = Part.of(step.outputs[0]), 0
        for piece in pieces:
            offset = whole.offset + start * np.dtype(layer.dtypes[1]).itemsize
            place = Part(whole.buffer, offset, piece.results[0].nbytes)
            outputs = (place,) if len(pieces) > 1 else step.outputs
            candidate = self.catalog.best(piece)
            yield replace(step, candidate=candidate, layer=piece, outputs=outputs)
            start += piece.filters


def _pass_size(filters: int, most: int) -> int:
    """Kernels take filters in pairs, and some in fours."""
    sizes = range(max(most - most % 2, 2), most // 2, -2)
    return min(sizes, key=lambda size: (filters % size > 0, size % 4 > 0))


def _filters(layer: Weighted, chosen: slice) -> Weighted:
    if len(layer.weights[chosen]) == layer.filters:
        return layer
    values = {field.name: getattr(layer, field.name) for field in fields(layer)}
    own: Any = {name: a[chosen] for name, a in values.items() if isinstance(a, np.ndarray)}
    return replace(layer, pitch=layer.output_step, **own)
