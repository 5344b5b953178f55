"""The graph that the frontends build and the passes rewrite."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tensorkiln.compiler.importers.layers import Layer
from tensorkiln.errors import UnsupportedError
from tensorkiln.model_file import MAX_ELEMENTS
from tensorkiln.tensors import Array, Shape, TensorSpec

Expr = Any  # TVM ships no type information

DEVICE_TYPES = frozenset(
    ["bool", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


@dataclass(frozen=True)
class Node:
    """An operator of the model file, under the names that its author knows."""

    index: int
    operator: str
    name: str

    def __str__(self) -> str:
        return f"#{self.index} {self.operator} {self.name!r}"


@dataclass
class Graph:
    """A Relax module, and what Relax has no place for.

    `main` takes the inputs and then the states, and returns the outputs and then the new states.
    A layer appears in it as a call to an external function, which TVM's passes leave alone.
    """

    module: tvm.IRModule = None
    inputs: list[TensorSpec] = field(default_factory=list)
    outputs: list[TensorSpec] = field(default_factory=list)
    states: list[Array] = field(default_factory=list)  # their initial values
    layers: dict[str, Layer] = field(default_factory=dict)  # by external symbol
    producers: dict[Expr, Node] = field(default_factory=dict)  # by variable, as imported
    origins: dict[str, list[Node]] = field(default_factory=dict)  # by callee, once fused
    # How the file stored weights that are float32 in the graph, so that flash can do the same.
    has_float16_weights: bool = False
    weight_scales: list[Array] = field(default_factory=list)

    def call_layer(self, layer: Layer, inputs: Sequence[Expr], result_type: Any) -> Expr:
        symbol = f"kiln.{layer.kind}.{len(self.layers)}"
        self.layers[symbol] = layer
        return relax.call_dps_packed(symbol, relax.Tuple(list(inputs)), result_type)

    def bindings(self, function: str = "main") -> Iterator[Any]:
        for block in self.module[function].body.blocks:
            yield from block.bindings

    def layer_of(self, value: Expr) -> Layer | None:
        return self.layers.get(callee(value) or "")

    def readers(self) -> dict[Expr, list[Any]]:
        """For each variable of `main`, the bindings that read it."""
        readers = defaultdict(list)
        for binding in self.bindings():
            for variable in relax.analysis.free_vars(binding.value):
                readers[variable].append(binding)
        return readers

    def rewrite(self, new_value: Callable[[Any], Expr]) -> None:
        """Give each binding of `main`, in order, a new value of the same type."""
        self.rebind([relax.VarBinding(old.var, new_value(old)) for old in self.bindings()])

    def rebind(self, bindings: Sequence[Any]) -> None:
        main = self.module["main"]
        body = relax.SeqExpr([relax.DataflowBlock(bindings)], main.body.body)
        self.module["main"] = relax.Function(main.params, body, main.ret_ty, attrs=main.attrs)
        self.module = relax.transform.Normalize()(self.module)


@dataclass(frozen=True, eq=False)
class Loop(Layer):
    """Runs a graph a known number of times.

    The layer takes the carried values and then the invariant ones, and so does the body, after the
    turn's number. The body gives the next carried values and then slices. The layer gives the last
    carried values, and then each slice stacked over all turns.
    """

    kind = "loop"
    body: Graph
    turns: int
    carried: int


def operator_name(value: Expr) -> str:
    """Such as "relax.add", or "" for anything but a call of an operator."""
    is_operator = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return str(value.op.name) if is_operator else ""


def callee(value: Expr) -> str | None:
    """The TIR function or the layer that `value` calls."""
    match operator_name(value):
        case "relax.call_tir":
            return str(value.args[0].name_hint)
        case "relax.call_dps_packed":
            return str(value.args[0].global_symbol)
    return None


def constant(array: Array) -> Expr:
    return relax.const(np.array(array, order="C"), array.dtype.name)


def value_of(value: Expr) -> Array | None:
    """A constant's contents."""
    return value.value.numpy() if isinstance(value, tvm.ir.GenericConst) else None


def static_shape(tensor_type: Any) -> Shape:
    if not isinstance(tensor_type, relax.TensorType):
        raise UnsupportedError("a value is not a tensor")
    shape = tensor_type.shape
    known = isinstance(shape, relax.ShapeExpr)
    if not known or not all(isinstance(size, tvm.tirx.IntImm) for size in shape.values):
        raise UnsupportedError("a shape depends on the data, so memory cannot be planned")
    return tuple(int(size) for size in shape.values)


def static_type(tensor_type: Any) -> tuple[str, Shape]:
    """The element type and shape of a tensor that a device can hold."""
    shape = static_shape(tensor_type)
    if str(tensor_type.dtype) not in DEVICE_TYPES:
        raise UnsupportedError(f"there is no arithmetic on {tensor_type.dtype} tensors")
    if math.prod(shape) > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor of {list(shape)} has over {MAX_ELEMENTS:,} elements")
    return str(tensor_type.dtype), shape
