"""The order in which a kernel reads one input and writes its output, read off its TIR.

Loops are run for all their turns at once, on arrays. Every value is a pair of bounds, so that what
depends on data, or a loop with too many turns, makes the answer conservative and never wrong.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.loops.builder import SPAN
from tensorkiln.tensors import Array

NO_READ = 2**40
_MOST_TURNS = 2**15
_LIMIT = 2**31

Bounds = tuple[Any, Any]
_UNKNOWN: Bounds = (-_LIMIT, _LIMIT)


@dataclass(frozen=True)
class Trace:
    """Along the first axis, events. Each reads first, and then writes."""

    reads: Array  # the lowest byte read, or NO_READ
    writes: Array  # the end of what is written, or 0

    @property
    def has_both(self) -> bool:
        return bool(self.writes.any() and (self.reads < NO_READ).any())

    def merged(self) -> "Trace":
        """One event, or two if it reads and writes: all writes first, which is the worst case."""
        reads, writes = self.reads.min(0, keepdims=True), self.writes.max(0, keepdims=True)
        if not self.has_both:
            return Trace(reads, writes)
        idle = np.full_like(reads, NO_READ), np.zeros_like(writes)
        return Trace(np.concatenate([idle[0], reads]), np.concatenate([writes, idle[1]]))


def trace(function: Any, source: int, result: int) -> Trace:
    """For the parameters with these indices."""
    tracer = _Tracer(function.params[source], function.params[result])
    found = tracer.statement(function.body, _Scope((), True, {}))
    return found or Trace(np.array([NO_READ]), np.array([0]))


@dataclass(frozen=True)
class _Scope:
    shape: tuple[int, ...]  # the turns of the loops around, innermost first
    is_reached: Any
    values: dict[Expr, Bounds]


class _Tracer:
    def __init__(self, source: Expr, result: Expr) -> None:
        self._sources, self._results = {source}, {result}
        self._read_size, self._write_size = source.dtype.itemsize, result.dtype.itemsize

    def statement(self, node: Any, scope: _Scope) -> Trace | None:
        match node:
            case tirx.SeqStmt():
                return _joined([self.statement(child, scope) for child in node.seq])
            case tirx.AttrStmt():
                return self.statement(node.body, scope)
            case tirx.For():
                return self._loop(node, scope)
            case tirx.While():
                body = _joined(
                    [self._event(node.condition, scope), self.statement(node.body, scope)]
                )
                return body and body.merged()
            case tirx.IfThenElse():
                return self._branch(node, scope)
            case tirx.Bind():
                scope.values[node.var] = _bounds(node.value, scope.values)
            case tirx.DeclBuffer():
                for aliases in (self._sources, self._results):
                    if node.data.args[0] in aliases:
                        aliases.add(node.buffer)
                return None
        return self._event(node, scope)

    def _branch(self, node: Any, scope: _Scope) -> Trace | None:
        surely, maybe = (bound > 0 for bound in _bounds(node.condition, scope.values))
        ways = (node.then_case, maybe), (node.else_case, np.logical_not(surely))
        traces = [
            self.statement(case, replace(scope, is_reached=scope.is_reached & is_taken))
            for case, is_taken in ways
            if case is not None
        ]
        return _joined([self._event(node.condition, scope), *traces])

    def _loop(self, node: Any, scope: _Scope) -> Trace | None:
        reads, writes, branches = self._survey(node)
        if not (reads or writes):
            return None
        first = _bounds(node.min, scope.values)[0]
        last = _bounds(node.min + node.extent, scope.values)[1] - 1
        extent = max(int(np.max(last - first)) + 1, 1)
        most = _MOST_TURNS // int(np.prod(scope.shape)) if (reads and writes) or branches else 1
        size = -(-extent // max(most, 1))  # of the blocks of turns that are taken as one
        shape = (-(-extent // size), *scope.shape)
        starts = first + size * np.arange(shape[0]).reshape(-1, *[1] * len(scope.shape))
        values = scope.values | {node.loop_var: (starts, np.minimum(starts + size - 1, last))}
        body = self.statement(node.body, _Scope(shape, scope.is_reached & (starts <= last), values))
        if body and size > 1:
            body = body.merged()
        arrays = (body.reads, body.writes) if body else ()
        whole = body and Trace(*(a.swapaxes(0, 1).reshape(-1, *scope.shape) for a in arrays))
        extents = self._event(node.min + node.extent, scope)
        return _joined([extents, whole, extents])

    def _survey(self, node: Any) -> tuple[bool, bool, bool]:
        """Whether it reads the source, writes the result, and has branches."""
        found: set[Any] = set()
        rules = [
            (tvm.ir.TensorLoad, lambda load: found.add(load.source)),
            (tirx.BufferStore, lambda store: found.add(store.buffer)),
            (tirx.DeclBuffer, lambda _: found.update(self._sources | self._results)),
            (tirx.IfThenElse, lambda _: found.add("branch")),
        ]
        tvm_ffi.structural_walk(node, rules)
        return bool(found & self._sources), bool(found & self._results), "branch" in found

    def _event(self, node: Any, scope: _Scope) -> Trace | None:
        reads, writes, spans, calls = [], [], [], []

        def load(access: Any) -> None:
            if access.source in self._sources:
                reads.append(_bounds(access.indices[0], scope.values)[0])

        def call(value: Any) -> None:
            name = value.op.name.split(".")[-1]
            if name == "address_of" and value.args[0].source in self._results:
                calls.append(value.args[0].indices[0])
            elif name == "call_extern" and value.args[0].value == SPAN:
                place = value.args[1].args[0]
                if place.source in self._results:
                    spans.append(place.indices[0] + value.args[2])

        tvm_ffi.structural_walk(node, [(tvm.ir.TensorLoad, load), (tvm.ir.Call, call)])
        if isinstance(node, tirx.BufferStore) and node.buffer in self._results:
            spans.append(node.indices[0] + 1)
        writes = [_bounds(end, scope.values)[1] for end in spans]
        if len(calls) > len(spans):
            writes.append(_LIMIT)
        if not (reads or writes):
            return None
        lowest = np.maximum(functools.reduce(np.minimum, reads, NO_READ), 0) * self._read_size
        end = functools.reduce(np.maximum, writes, 0) * self._write_size
        event = Trace(
            np.broadcast_to(np.where(scope.is_reached, lowest, NO_READ), (1, *scope.shape)),
            np.broadcast_to(np.where(scope.is_reached, end, 0), (1, *scope.shape)),
        )
        return event.merged() if calls else event  # a helper may do either first


def _joined(traces: list[Trace | None]) -> Trace | None:
    kept: list[Trace] = []
    for each in filter(None, traces):
        if kept and not kept[-1].writes.any() and len(each.reads) == 1:
            each = Trace(np.minimum(kept.pop().reads.min(0), each.reads), each.writes)
        kept.append(each if each.has_both else each.merged())
    if not kept:
        return None
    whole = Trace(np.concatenate([t.reads for t in kept]), np.concatenate([t.writes for t in kept]))
    return whole if whole.has_both else whole.merged()


def _at_corners(function: Callable[[Any, Any], Any]) -> Callable[[Bounds, Bounds], Bounds]:
    """For a function that is monotonic in each argument."""

    def bounds(a: Bounds, b: Bounds) -> Bounds:
        if a[0] is a[1] and b[0] is b[1]:
            value = function(a[0], b[0]) * 1
            return value, value
        corners = [function(x, y) * 1 for x in a for y in b]
        ends = functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)
        return np.clip(ends[0], *_UNKNOWN), np.clip(ends[1], *_UNKNOWN)

    return bounds


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    is_plain = np.min(a[0]) >= 0 and np.min(b[0]) > 0 and np.max(a[1]) < _LIMIT
    return _at_corners(operator.floordiv)(a, b) if is_plain else _UNKNOWN


def _remainder(a: Bounds, b: Bounds) -> Bounds:
    if np.min(a[0]) < 0 or np.min(b[0]) <= 0 or np.any(b[0] != b[1]):
        return _UNKNOWN
    wraps = a[0] // b[0] != a[1] // b[0]
    return np.where(wraps, 0, a[0] % b[0]), np.where(wraps, b[0] - 1, a[1] % b[0])


_BINARY = {
    tirx.Add: _at_corners(operator.add),
    tirx.Sub: _at_corners(operator.sub),
    tirx.Mul: _at_corners(operator.mul),
    tirx.Min: _at_corners(np.minimum),
    tirx.Max: _at_corners(np.maximum),
    tirx.LT: _at_corners(operator.lt),
    tirx.LE: _at_corners(operator.le),
    tirx.GT: _at_corners(operator.gt),
    tirx.GE: _at_corners(operator.ge),
    tirx.And: _at_corners(np.minimum),
    tirx.Or: _at_corners(np.maximum),
    tirx.Div: _quotient,
    tirx.Mod: _remainder,
}


def _bounds(node: Expr, values: dict[Expr, Bounds]) -> Bounds:
    if isinstance(node, tirx.IntImm):
        value = int(node.value)
        return (value, value) if abs(value) < _LIMIT else _UNKNOWN
    if isinstance(node, tirx.Var):
        return values.get(node, _UNKNOWN)
    if type(node) in _BINARY and str(node.a.ty) in ("int32", "int64", "bool"):
        a, b = _bounds(node.a, values), _bounds(node.b, values)
        is_logic = isinstance(node, tirx.And | tirx.Or)
        if is_logic or not (a is _UNKNOWN or b is _UNKNOWN):
            return _BINARY[type(node)](a, b)
    return _UNKNOWN
