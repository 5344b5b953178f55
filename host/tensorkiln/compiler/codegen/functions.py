"""Prints a kernel's TIR function as a C function."""

import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.compiler.codegen.expressions import (
    LIBM,
    Binding,
    ExpressionPrinter,
    arithmetic_type,
)
from tensorkiln.compiler.codegen.literals import c_type
from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.program import Helper, Parameter, Step
from tensorkiln.errors import UnsupportedError
from tensorkiln.support.templating import C_KEYWORDS

_RESERVED = C_KEYWORDS | LIBM | {"isnan", "status"}


@dataclass(frozen=True)
class Function:
    parameters: list[str]
    pointer_types: list[str]
    body: str
    can_fail: bool
    uses_float: bool


def print_function(step: Step, link: Callable[[Helper], str], shared: Container[int]) -> Function:
    """`shared` are the indices of the operands that overlap another."""
    return _FunctionPrinter(step, link).function(shared)


class _FunctionPrinter:
    def __init__(self, step: Step, link: Callable[[Helper], str]) -> None:
        self._step = step
        self._print = ExpressionPrinter(link, {h.key: h for h in step.kernel.helpers})
        self._in_scope: list[str] = []
        self._read = _variables(step.kernel.function.body)

    def function(self, shared: Container[int]) -> Function:
        step, function = self._step, self._step.kernel.function
        names, types = [], []
        for index, (buffer, operand) in enumerate(zip(function.params, step.operands, strict=True)):
            is_read_only = index < len(step.inputs) or isinstance(operand, Parameter)
            pointer = f"{c_type(str(buffer.dtype))} *"
            types.append(f"const {pointer}" if is_read_only else pointer)
            names.append(self._declare(buffer, self._role(index) or buffer.name))
        lines = self._block(function.body)
        unused = [
            f"    (void){self._print.names[p]};" for p in function.params if p not in self._read
        ]
        if self._print.can_fail:
            lines = ["    int status = 0;", *lines, "    return status;"]
        parameters = [
            f"{kind}{name}" if index in shared else f"{kind}restrict {name}"
            for index, (kind, name) in enumerate(zip(types, names, strict=True))
        ]
        body, uses_float = "\n".join(unused + lines), _uses_float(function)
        return Function(parameters, types, body, self._print.can_fail, uses_float)

    def _role(self, index: int) -> str | None:
        """TOPI's names for arguments say nothing, so they are named for what they are."""
        step = self._step
        if step.kernel.method != "TOPI" or index >= len(step.inputs) + len(step.outputs):
            return None
        if index >= len(step.inputs):
            return "output"
        return "constant" if isinstance(step.inputs[index], Parameter) else "input"

    def _declare(self, variable: Expr, hint: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "_", hint.lower()).removeprefix("t_")
        stem = stem.replace("_intermediate", "").lstrip("_0123456789").rstrip("_") or "v"
        name, count = stem, 1
        while name in self._in_scope or name in _RESERVED:
            count += 1
            name = f"{stem}_{count}"
        self._in_scope.append(name)
        self._print.names[variable] = name
        return name

    def _block(self, body: Any) -> list[str]:
        depth = len(self._in_scope)
        lines = [f"    {line}" for line in self._statement(body)]
        del self._in_scope[depth:]
        return lines

    def _statement(self, node: Any) -> Iterator[str]:
        c = self._print
        match node:
            case tirx.SeqStmt():
                yield from self._sequence(node.seq)
            case tirx.AttrStmt():
                yield from self._statement(node.body)
            case tirx.For():
                yield from self._loop(node)
            case tirx.While():
                yield from [f"while ({c(node.condition)}) {{", *self._block(node.body), "}"]
            case tirx.IfThenElse():
                yield from [f"if ({c(node.condition)}) {{", *self._block(node.then_case)]
                if node.else_case is not None:
                    yield from ["} else {", *self._block(node.else_case)]
                yield "}"
            case tirx.BufferStore():
                yield self._assignment(node)
            case tirx.Bind():
                value, name = c(node.value), self._declare(node.var, node.var.name)
                yield f"const {c_type(arithmetic_type(node.var))} {name} = {value};"
            case tirx.AllocBuffer():
                yield self._local(node.buffer)
            case tirx.DeclBuffer():
                self._alias(node.buffer, node.data.args[0])
            case tirx.Evaluate():
                if isinstance(node.value, tvm.ir.Call):
                    yield f"{c(node.value)};"
            case _:
                raise UnsupportedError(f"it needs {type(node).__name__} statements")

    def _sequence(self, statements: Sequence[Any]) -> Iterator[str]:
        """Joins a variable with its first value, and drops constants that nothing reads."""
        pending = [s for s in statements if not isinstance(s, tirx.Bind) or s.var in self._read]
        while pending:
            node = pending.pop(0)
            if isinstance(node, tirx.AllocBuffer) and pending and _sets(pending[0], node.buffer):
                yield self._local(node.buffer, self._print(pending.pop(0).value))
            else:
                yield from self._statement(node)

    def _loop(self, node: Any) -> Iterator[str]:
        c, depth = self._print, len(self._in_scope)
        is_difference = isinstance(node.extent, tirx.Sub) and node.extent.b.same_as(node.min)
        end = node.extent.a if is_difference else node.min + node.extent
        start, stop = c(node.min), c(end, Binding.SUM)
        index = self._declare(node.loop_var, node.loop_var.name)
        step = f"{index}++" if node.step is None else f"{index} += {c(node.step)}"
        counter = c_type(str(node.loop_var.ty))
        yield f"for ({counter} {index} = {start}; {index} < {stop}; {step}) {{"
        yield from [*self._block(node.body), "}"]
        del self._in_scope[depth:]

    def _assignment(self, node: Any) -> str:
        target, value = self._print.element(node.buffer, node.indices), node.value
        if isinstance(value, tirx.Add) and self._print(value.a) == target:
            return f"{target} += {self._print(value.b)};"
        return f"{target} = {self._print(value)};"

    def _local(self, buffer: Expr, initial: str = "0") -> str:
        count = math.prod(map(int, buffer.shape))
        declaration = f"{c_type(str(buffer.dtype))} {self._declare(buffer, buffer.name)}"
        if count > 1:
            return f"{declaration}[{count}] = {{0}};"
        self._print.scalars.add(buffer)
        return f"{declaration} = {initial};"

    def _alias(self, view: Expr, buffer: Expr) -> None:
        if view.dtype != buffer.dtype:
            raise UnsupportedError(f"it reads {buffer.dtype} memory as {view.dtype}")
        self._print.names[view] = self._print.names[buffer]
        if buffer in self._print.scalars:
            self._print.scalars.add(view)


def _variables(body: Any) -> set[Expr]:
    """Those that it uses, other than to define constants that are not used themselves."""
    used: set[Expr] = set()
    values: dict[Expr, Expr] = {}

    def define(bind: Any) -> Any:
        values[bind.var] = bind.value
        return tirx.Evaluate(0)

    pending = [tvm_ffi.structural_map(body, (tirx.Bind, define))]
    while pending:
        found: set[Expr] = set()
        tvm_ffi.structural_walk(pending.pop(), (tirx.Var, found.add))
        pending += [values[variable] for variable in found - used if variable in values]
        used |= found
    return used


def _sets(statement: Any, buffer: Expr) -> bool:
    is_scalar = math.prod(map(int, buffer.shape)) == 1
    return (
        is_scalar and isinstance(statement, tirx.BufferStore) and statement.buffer.same_as(buffer)
    )


def _uses_float(function: Any) -> bool:
    dtypes = {str(buffer.dtype) for buffer in function.params}
    tvm_ffi.structural_walk(function.body, (tirx.Cast, lambda cast: dtypes.add(str(cast.ty))))
    return any("float" in dtype for dtype in dtypes)
