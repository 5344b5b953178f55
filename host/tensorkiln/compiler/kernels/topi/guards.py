"""Checks what only the data can get wrong: indices and divisors that are read from tensors.

A failed check records its code and carries on with a harmless value, so no kernel leaves the arena.
"""

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.program import Helper, operations

STATUS = "status"  # a call_extern of this name is the address of the kernel's return code

_CHECKED_INDEX = Helper(
    "checked_index",
    """\
$inline int32_t $self(int64_t index, int32_t extent, int *status) {
    if (index >= 0 && index < extent) return (int32_t)index;
    *status = ${NAME}_ERROR_INDEX;
    return 0;
}""",
    cost=operations(branch=1),
)

_CHECKED_DIVISOR = Helper(
    "checked_divisor",
    """\
$inline int64_t $self(int64_t divisor, int64_t dividend, int64_t lowest, int *status) {
    if (divisor != 0 && !(divisor == -1 && dividend == lowest)) return divisor;
    *status = ${NAME}_ERROR_DIVISION;
    return 1;
}""",
    cost=operations(branch=2),
)


def guard_against_data(function: Any) -> tuple[Any, tuple[Helper, ...]]:
    guards = _Guards()
    tvm_ffi.structural_walk(function.body, ((tirx.Bind, tirx.Let), guards.note_binding))
    tvm_ffi.structural_walk(function.body, (tirx.For, guards.note_loop), order="pre")
    rules = [
        (tvm.ir.TensorLoad, guards.load),
        (tirx.BufferStore, guards.store),
        ((tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod), guards.division),
    ]
    return function.with_body(tvm_ffi.structural_map(function.body, rules)), tuple(guards.helpers)


class _Guards:
    def __init__(self) -> None:
        self.helpers: list[Helper] = []
        self._from_data: set[Expr] = set()

    def note_binding(self, binding: Any) -> None:
        if self._depends_on_data(binding.value):
            self._from_data.add(binding.var)

    def note_loop(self, loop: Any) -> None:
        if self._depends_on_data(loop.min) or self._depends_on_data(loop.extent):
            self._from_data.add(loop.loop_var)

    def load(self, load: Any) -> Expr:
        return tirx.BufferLoad(load.source, self._indices(load.source, load.indices))

    def store(self, store: Any) -> Any:
        indices = self._indices(store.buffer, store.indices)
        return tirx.BufferStore(store.buffer, store.value, indices)

    def division(self, node: Any) -> Expr:
        if "int" not in str(node.ty) or not self._depends_on_data(node.b):
            return node
        lowest = np.iinfo(str(node.ty)).min or -(2**63)  # the one dividend that -1 cannot take
        bounds = node.a, tirx.const(lowest, "int64")
        return type(node)(node.a, self._check(_CHECKED_DIVISOR, "int64", node.b, *bounds))

    def _indices(self, buffer: Expr, indices: list[Expr]) -> list[Expr]:
        return [
            self._check(_CHECKED_INDEX, "int32", index, extent)
            if self._depends_on_data(index)
            else index
            for index, extent in zip(indices, buffer.shape, strict=True)
        ]

    def _check(self, helper: Helper, dtype: str, value: Expr, *bounds: Expr) -> Expr:
        self.helpers.append(helper)
        status = tirx.call_extern("int32", STATUS)
        return tirx.call_extern(dtype, helper.key, value, *bounds, status).astype(str(value.ty))

    def _depends_on_data(self, expression: Expr) -> bool:
        found: list[bool] = []
        rules = [
            (tvm.ir.TensorLoad, lambda _: found.append(True)),
            (tirx.Var, lambda variable: found.append(variable in self._from_data)),
        ]
        tvm_ffi.structural_walk(expression, rules)
        return any(found)
