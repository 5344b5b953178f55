"""Single numbers that an update may replace, such as zero points, and their form in TIR.

Arrays are parameters anyway. A single number would end up as a literal in the code, so it is
wrapped in `Trained`. TIR sees that as a marked literal, which it cannot fold, and which
`kernels/weights/settings.py` turns into a load from the parameters.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.tensors import Array

_Number = TypeVar("_Number", bound=float)
_MARK = "kiln.trained"


def _both_ways(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method and its reflection."""

    def method(left: Any, right: Any) -> Any:
        if isinstance(left, int | Trained) and isinstance(right, int | Trained):
            return Trained(operation(int(left), int(right)))
        if isinstance(left, tvm.ir.Expr) or isinstance(right, tvm.ir.Expr):
            return operation(tirx.convert(left), tirx.convert(right))
        return NotImplemented

    return method, lambda right, left: method(left, right)


@dataclass(frozen=True)
class Trained:
    """Stands in for an integer on whose value the code must not depend.

    Integer arithmetic gives another `Trained`, and it can go into TIR or into an array. It equals
    no plain number, so a shortcut such as `zero == 0` is not taken. Any other use, such as `if`,
    `<` or `/`, is a TypeError. Only `int()` gives the value, for checks and for packing.
    """

    value: int

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)

    def __neg__(self) -> "Trained":
        return Trained(-self.value)

    def __int__(self) -> int:
        return self.value

    def __bool__(self) -> bool:
        raise TypeError("the code must not depend on a number that an update may replace")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """Without this, a sum with one of NumPy's scalars would be a plain number."""
        plain = (int(each) if isinstance(each, Trained) else each for each in operands)
        result = getattr(ufunc, method)(*plain, **options)
        if isinstance(result, np.integer):
            return Trained(int(result))
        return result if isinstance(result, np.ndarray) else NotImplemented

    def __tvm_ffi_object__(self) -> Any:
        return marked(tirx.convert(self.value))


def trained_if(is_updatable: bool, number: _Number) -> _Number:
    """Floats stay as they are."""
    is_wrapped = is_updatable and not isinstance(number, float)
    return cast(_Number, Trained(int(number))) if is_wrapped else number


def marked(literal: Any) -> Any:
    """A Let is rare in kernels, so the search for marks seldom has to call back into Python."""
    variable = tirx.Var(_MARK, literal.ty)
    return tirx.Let(variable, literal, variable)


def without_marks(node: Any, replacement: Callable[[Any], Any] = lambda literal: literal) -> Any:
    """TIR with something else for each marked literal. Nothing is folded."""

    def replaced(let: Any) -> Any:
        return replacement(let.value) if let.var.name == _MARK else let

    return tvm_ffi.structural_map(node, (tirx.Let, replaced))


def with_literals_marked(value: Any) -> Any:
    """Marks all but integer divisors, for a formula that does not tell which are trained."""

    def unmarked_divisor(node: Any) -> Any:
        return node if "float" in str(node.ty) else type(node)(node.a, without_marks(node.b))

    rules = [((tirx.IntImm, tirx.FloatImm), marked), ((tirx.Div, tirx.Mod), unmarked_divisor)]
    return tvm_ffi.structural_map(value, rules)
