"""The estimated cycles of each of a kernel's statements, which tell where a run may be cut."""

import weakref
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.program import Candidate
from tensorkiln.compiler.kernels.selection.estimates import Estimate
from tensorkiln.machine import Machine

_SHORT_BRANCH = 10  # cycles
_KNOWN = weakref.WeakKeyDictionary[Candidate, "Effort"]()


class Effort:
    """Nothing can interrupt a helper, so no stretch is shorter than `routine_cycles`."""

    @classmethod
    def of(cls, candidate: Candidate, machine: Machine) -> "Effort":
        if candidate not in _KNOWN:
            _KNOWN[candidate] = cls(candidate, machine)
        return _KNOWN[candidate]

    def __init__(self, candidate: Candidate, machine: Machine) -> None:
        kernel = candidate.kernel
        self._estimate = estimate = Estimate(kernel, machine)
        body = kernel.function.body
        self._values = {each.var: each.value for each in _nodes(body, tirx.Bind, tirx.Let)}
        self._values |= {each.loop_var: each.min for each in _nodes(body, tirx.For)}
        # The waits for flash are spread over the work.
        self._scale = max(candidate.cycles / estimate.whole.work, 1)
        self.routine_cycles = estimate.longest_call * self._scale
        self.total = estimate.whole.work * self._scale
        self._kernel = kernel

    def __call__(self, statement: Any) -> float:
        return self._estimate.work[statement] * self._scale

    @property
    def looks_up(self) -> bool:
        """Whether the model's input decides which constants it reads, or where a helper reads."""
        body, parts = self._kernel.function.body, list[Any]()
        for node in _nodes(body, tvm.ir.TensorLoad, tirx.Select, tirx.IfThenElse, tvm.ir.Call):
            if isinstance(node, tvm.ir.TensorLoad):
                parts.append((node.indices[0], node))
            elif not isinstance(node, tvm.ir.Call):
                parts.append((node.condition, node))
            elif node.op.name.endswith("if_then_else"):
                parts.append((node.args[0], node))
            elif node.op.name.endswith("address_of") and self._is_from_data(
                node.args[0].indices[0]
            ):
                return True
        parts += [(node.a, node.b) for node in _nodes(body, tirx.And, tirx.Or)]
        parts += [(body, loop) for loop in _nodes(body, tirx.For, tirx.While) if self.is_open(loop)]
        return any(helper.looks_up for helper in self._kernel.helpers) or any(
            self._reads_constants(chosen) and self._is_from_data(choice) for choice, chosen in parts
        )

    def is_open(self, node: Any) -> bool:
        """Whether the model's input decides how long a loop or a branch takes."""
        if isinstance(node, tirx.IfThenElse):
            ways = [way for way in (node.then_case, node.else_case) if way is not None]
            if max(map(self, ways)) <= _SHORT_BRANCH and not _nodes(node, tirx.For, tirx.While):
                return False
        return isinstance(node, tirx.While) or self._is_from_data(
            node.extent if isinstance(node, tirx.For) else node.condition
        )

    def has_open(self, statement: Any) -> bool:
        return any(map(self.is_open, _nodes(statement, tirx.For, tirx.While, tirx.IfThenElse)))

    def _is_from_data(self, value: Expr) -> bool:
        return any(load.source not in self._estimate.constants for load in self._loads(value))

    def _reads_constants(self, node: Any) -> bool:
        loads = _nodes(node, tvm.ir.TensorLoad)
        return any(load.source in self._estimate.constants for load in loads)

    def _loads(self, value: Expr) -> Iterator[Any]:
        for each in _nodes(value, tvm.ir.TensorLoad, tirx.Var):
            if isinstance(each, tvm.ir.TensorLoad):
                yield each
            elif each in self._values:
                yield from self._loads(self._values[each])


def _nodes(root: Any, *kinds: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kinds, found.append))
    return found
