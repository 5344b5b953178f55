"""The estimated cycles of each of a kernel's statements, which tell where a run may be cut."""

import weakref
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.estimates import Estimate
from tensorkiln.compiler.kernels.program import Candidate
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
        self._values: dict[Expr, Expr] = {}
        tvm_ffi.structural_walk(kernel.function.body, (tirx.Bind, self._note))
        # The waits for flash are spread over the work.
        self._scale = max(candidate.cycles / estimate.whole.work, 1)
        self.routine_cycles = estimate.longest_call * self._scale
        self.total = estimate.whole.work * self._scale
        self.has_searches = any(helper.is_search for helper in kernel.helpers)
        self.varies = self.has_searches or self.has_open(kernel.function.body)

    def __call__(self, statement: Any) -> float:
        return self._estimate.work[statement] * self._scale

    def is_open(self, node: Any) -> bool:
        """Whether the model's input decides how long a loop or a branch takes."""
        if isinstance(node, tirx.IfThenElse):
            ways = [way for way in (node.then_case, node.else_case) if way is not None]
            if max(map(self, ways)) <= _SHORT_BRANCH:
                return False
        return isinstance(node, tirx.While) or any(
            load.source not in self._estimate.constants
            for load in self._loads(node.extent if isinstance(node, tirx.For) else node.condition)
        )

    def has_open(self, statement: Any) -> bool:
        nodes: list[Any] = []
        kinds = tirx.For, tirx.While, tirx.IfThenElse
        tvm_ffi.structural_walk(statement, (kinds, nodes.append))
        return any(map(self.is_open, nodes))

    def _note(self, binding: Any) -> None:
        self._values[binding.var] = binding.value

    def _loads(self, value: Expr) -> Iterator[Any]:
        found: list[Any] = []
        tvm_ffi.structural_walk(value, ((tvm.ir.TensorLoad, tirx.Var), found.append))
        for each in found:
            if isinstance(each, tvm.ir.TensorLoad):
                yield each
            elif each in self._values:
                yield from self._loads(self._values[each])
