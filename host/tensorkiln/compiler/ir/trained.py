"""Keeps what training changes out of the code, for a model whose parameters can be replaced.

Arrays are parameters anyway. Single numbers, such as zero points, are `Trained`: TIR sees each as a
marked literal, which it cannot fold and which `kernels/settings.py` makes a load. A generator that
takes a shortcut for certain values asks `is_updatable` first. What neither catches still gives the
right code, but under another layout id.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import tvm
import tvm_ffi
from tvm import tirx

_N = TypeVar("_N", bound=float)
_MARK = "kiln.trained"
_IS_UPDATABLE = ContextVar("updatable", default=False)


@contextlib.contextmanager
def updatable(is_on: bool) -> Iterator[None]:
    token = _IS_UPDATABLE.set(is_on)
    try:
        yield
    finally:
        _IS_UPDATABLE.reset(token)


def is_updatable() -> bool:
    return _IS_UPDATABLE.get()


def _staying_trained(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = operation(*operands)
        return result if result is NotImplemented else Trained(result)

    return method


class Trained(int):
    """An integer that retraining may change, as it may all sums and products with it."""

    __add__ = __radd__ = _staying_trained(int.__add__)
    __mul__ = __rmul__ = _staying_trained(int.__mul__)
    __sub__, __rsub__ = _staying_trained(int.__sub__), _staying_trained(int.__rsub__)
    __neg__, __lshift__ = _staying_trained(int.__neg__), _staying_trained(int.__lshift__)

    def __tvm_ffi_object__(self) -> Any:
        return marked(tirx.convert(int(self)))


def trained(value: _N) -> _N:
    """Floats stay as they are."""
    return cast(_N, Trained(value)) if is_updatable() and not isinstance(value, float) else value


def marked(literal: Any) -> Any:
    return tirx.call_pure_extern(str(literal.ty), _MARK, literal)


def without_marks(node: Any, replacement: Callable[[Any], Any] = lambda literal: literal) -> Any:
    """TIR with something else for each marked literal. Nothing is folded."""

    def replaced(call: Any) -> Any:
        is_mark = call.args and getattr(call.args[0], "value", None) == _MARK
        return replacement(call.args[1]) if is_mark else call

    return tvm_ffi.structural_map(node, (tvm.ir.Call, replaced)) if is_updatable() else node


def with_literals_marked(value: Any) -> Any:
    """All of them, for a formula that does not tell which are trained. Divisors are not."""

    def unmarked_divisor(node: Any) -> Any:
        return node if "float" in str(node.ty) else type(node)(node.a, without_marks(node.b))

    rules = [((tirx.IntImm, tirx.FloatImm), marked), ((tirx.Div, tirx.Mod), unmarked_divisor)]
    return tvm_ffi.structural_map(value, rules) if is_updatable() else value
