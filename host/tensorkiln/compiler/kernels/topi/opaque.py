"""Hides arithmetic on data from TVM's simplifier, whose algebra is that of unbounded numbers.

It would cancel `(x + c) - c`, take `x * 0` for 0 and `a < a + 1` for true. None of them holds for
floats, or for integers that wrap.
"""

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.trained import marked

OPAQUE = "kiln.opaque"  # takes a value and its side, so that `x - x` does not cancel
_WRAPPING = (tirx.Add, tirx.Sub, tirx.Mul)
_ARITHMETIC = (*_WRAPPING, tirx.Div, tirx.Min, tirx.Max)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.Not)


def with_opaque_data(function: Any) -> Any:
    def hidden(node: Any) -> Expr:
        loads: list[Any] = []
        tvm_ffi.structural_walk(node, (tvm.ir.TensorLoad, loads.append))
        if not loads:
            return node
        sides, dtype = [node.a] if isinstance(node, tirx.Not) else [node.a, node.b], str(node.ty)
        if isinstance(node, _WRAPPING) and dtype in ("int32", "int64"):  # which C leaves undefined
            sides = [tirx.Cast(f"u{dtype}", side) for side in sides]
        opaque = (tirx.call_pure_extern(str(x.ty), OPAQUE, x, i) for i, x in enumerate(sides))
        return type(node)(*opaque).astype(dtype)

    def from_infinity(store: Any) -> Any:
        """TOPI starts a maximum from the least finite number, which -inf would not replace."""
        value = store.value
        if isinstance(value, tirx.FloatImm) and abs(value.value) == np.finfo(str(value.ty)).max:
            value = tirx.const(value.value * np.inf, str(value.ty))
        return tirx.BufferStore(store.buffer, value, store.indices)

    def started(block: Any) -> Any:
        if block.init is None:
            return block
        init = tvm_ffi.structural_map(block.init, (tirx.BufferStore, from_infinity))
        parts = block.iter_vars, block.reads, block.writes, block.name_hint, block.body, init
        return s_tir.SBlock(*parts, block.alloc_buffers, block.match_buffers, block.annotations)

    rules = [(_ARITHMETIC + _COMPARISONS, hidden), (s_tir.SBlock, started)]
    return function.with_body(tvm_ffi.structural_map(function.body, rules))


def revealed(function: Any, is_updatable: bool) -> Any:
    """Removes the wrappers. A literal that is combined with data may be a trained number."""

    def unwrapped(call: Any) -> Expr:
        is_ours = call.args and getattr(call.args[0], "value", None) == OPAQUE
        if is_ours and is_updatable and isinstance(call.args[1], tirx.IntImm | tirx.FloatImm):
            return marked(call.args[1])
        return call.args[1] if is_ours else call

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, unwrapped)))
