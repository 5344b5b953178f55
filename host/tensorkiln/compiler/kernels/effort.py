"""Spreads a kernel's estimated cycles over its statements, to tell where a run may be cut."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.cost import TURN_CYCLES, operation_cycles
from tensorkiln.compiler.kernels.program import Candidate, Parameter
from tensorkiln.hardware import Hardware

_USUAL_TURNS = 6  # of a loop whose length varies from place to place
_SHORT_BRANCH = 10  # cycles
_LIBRARY_OPERATIONS = 24  # in a function such as expf
_ARITHMETIC = tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.Min, tirx.Max, tirx.Cast
_KNOWN = weakref.WeakKeyDictionary[Candidate, "Effort"]()

_Tally = tuple[float, float]  # the cycles of plain C, and the calls of routines


class Effort:
    """A routine is a helper that is not inlined. Nothing can interrupt one."""

    @classmethod
    def of(cls, candidate: Candidate, hardware: Hardware) -> "Effort":
        if candidate not in _KNOWN:
            _KNOWN[candidate] = cls(candidate, hardware)
        return _KNOWN[candidate]

    def __init__(self, candidate: Candidate, hardware: Hardware) -> None:
        kernel, self._hardware = candidate.kernel, hardware
        self._routines = {h.key for h in kernel.helpers if "$inline" not in h.source}
        own = zip(reversed(kernel.function.params), reversed(kernel.own), strict=False)
        self._constants = {buffer for buffer, operand in own if isinstance(operand, Parameter)}
        self._values: dict[Expr, Expr] = {}
        self._tallies: dict[Any, _Tally] = {}
        plain, calls = self._tally(kernel.function.body)
        # A helper that leaves a loop early, as a walk down a tree does, is all that the TIR hides.
        self.has_searches = any("break;" in helper.source for helper in kernel.helpers)
        self._scale = 1 if calls else max(candidate.cycles / max(plain, 1), 1)
        self.routine_cycles = calls and max(candidate.cycles - plain, candidate.cycles / 2) / calls
        self.total = self(kernel.function.body)
        self.varies = self.has_searches or self.has_open(kernel.function.body)

    def __call__(self, statement: Any) -> float:
        plain, calls = self._tally(statement)
        return plain * self._scale + calls * self.routine_cycles

    def is_open(self, node: Any) -> bool:
        """Whether the model's input decides how long a loop or a branch takes."""
        if isinstance(node, tirx.IfThenElse) and self(node) <= _SHORT_BRANCH:
            return False
        return isinstance(node, tirx.While) or any(
            load.source not in self._constants
            for load in self._loads(node.extent if isinstance(node, tirx.For) else node.condition)
        )

    def has_open(self, statement: Any) -> bool:
        nodes: list[Any] = []
        kinds = tirx.For, tirx.While, tirx.IfThenElse
        tvm_ffi.structural_walk(statement, (kinds, nodes.append))
        return any(map(self.is_open, nodes))

    def _loads(self, value: Expr) -> Iterator[Any]:
        found: list[Any] = []
        tvm_ffi.structural_walk(value, ((tvm.ir.TensorLoad, tirx.Var), found.append))
        for each in found:
            if isinstance(each, tvm.ir.TensorLoad):
                yield each
            elif each in self._values:
                yield from self._loads(self._values[each])

    def _tally(self, node: Any) -> _Tally:
        if node not in self._tallies:
            self._tallies[node] = self._counted(node)
        return self._tallies[node]

    def _counted(self, node: Any) -> _Tally:
        match node:
            case tirx.SeqStmt():
                plain, calls = zip(*map(self._tally, node.seq), strict=True)
                return sum(plain), sum(calls)
            case tirx.AttrStmt():
                return self._tally(node.body)
            case tirx.For() | tirx.While():
                turns = self._most(getattr(node, "extent", None))
                turns = _USUAL_TURNS if turns == math.inf else turns
                each, calls_each = self._tally(node.body)
                return turns * (each + TURN_CYCLES), turns * calls_each
            case tirx.IfThenElse():
                ways = [self._tally(w) for w in (node.then_case, node.else_case) if w is not None]
                return TURN_CYCLES + max(way[0] for way in ways), max(way[1] for way in ways)
            case tirx.Bind():
                self._values[node.var] = node.value
        return self._of_simple(node)

    def _most(self, value: Expr) -> float:
        if isinstance(value, tirx.IntImm):
            return int(value.value)
        if isinstance(value, tirx.Min):
            return min(self._most(value.a), self._most(value.b))
        return self._most(self._values[value]) if value in self._values else math.inf

    def _of_simple(self, statement: Any) -> _Tally:
        nodes: list[Any] = []
        kinds = *_ARITHMETIC, tirx.Select, tvm.ir.TensorLoad, tvm.ir.Call
        tvm_ffi.structural_walk(statement, (kinds, nodes.append))
        is_call = isinstance(statement, tirx.Evaluate)
        if is_call and any(_callee(node) in self._routines for node in nodes):
            return 0, 1
        return 1 + sum(map(self._cycles, nodes)), 0

    def _cycles(self, node: Any) -> float:
        dtype = str(node.ty)
        if isinstance(node, tvm.ir.Call):
            operations = _LIBRARY_OPERATIONS if "float" in dtype else 2
            return operations * operation_cycles(self._hardware, dtype)
        return operation_cycles(self._hardware, dtype) if isinstance(node, _ARITHMETIC) else 1


def _callee(node: Any) -> str | None:
    is_call = isinstance(node, tvm.ir.Call) and node.args
    return getattr(node.args[0], "value", None) if is_call else None
