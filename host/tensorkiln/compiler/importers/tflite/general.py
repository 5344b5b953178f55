"""TFLite operators that have no converter of ours, taken one at a time through TVM's importer."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import tflite
from tvm import relax
from tvm.relax.frontend.tflite.tflite_frontend import ExprTable, OperatorConverter

from tensorkiln.compiler.importers.emitter import require
from tensorkiln.compiler.importers.graph import Expr
from tensorkiln.compiler.importers.tflite.reader import Operator, Tensor
from tensorkiln.compiler.importers.tflite.scope import Scope

# TVM converts these, but to control flow, to calls of its runtime, to a constant where there is
# state, or to noise.
REFUSED = {
    kind: reason
    for reason, kinds in {
        "control flow that depends on the data is not supported": "CALL IF STABLEHLO_WHILE",
        "random numbers are not supported": """MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM
            STABLEHLO_RNG_BIT_GENERATOR""",
        "hash tables are not supported": "HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE",
        "complex numbers are not supported": "COMPLEX_ABS IMAG REAL RFFT2D",
        "the shape of its result depends on the data": "UNIQUE WHERE",
        "of the fused recurrent operators, only UNIDIRECTIONAL_SEQUENCE_LSTM is supported": """LSTM
            BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_RNN""",
        "the operator is not supported": """BITCAST DELEGATE DENSIFY MATRIX_DIAG MATRIX_SET_DIAG
            PLACEHOLDER_FOR_GREATER_OP_CODES SPARSE_TO_DENSE STABLEHLO_CUSTOM_CALL""",
    }.items()
    for kind in kinds.split()
}


def convert_with_tvm(scope: Scope, op: Operator) -> list[Expr]:
    kind, emit = op.node.operator, scope.emit
    require(kind not in REFUSED, REFUSED.get(kind, ""))
    require(not any(t.is_variable for t in op.inputs), "this stateful operator is not supported")
    # Constants are left for TVM to read, since it needs some as numbers.
    widened = {t.index for t in op.inputs if t.is_quantized and op.result.dtype == "float32"}
    values = {t.index: scope.real(t) for t in op.inputs if t.index in widened}
    values |= {t.index: scope[t] for t in op.inputs if t.data is None}
    tensors, known = {t.index: t for t in op.inputs + op.outputs}, ExprTable()
    model = _WithFolded(scope.subgraph.model, tensors)
    tables = _NamedByIndex(scope.subgraph.table, tensors, widened)
    converters = OperatorConverter(model, tables, known, emit.builder).convert_map
    require(kind in converters, "the operator is not supported")
    is_sized_late = kind == "SLICE" and op.inputs[2].data is None
    require(not is_sized_late, "the shape of its result depends on the data")
    values |= _corrected_input(scope, op)
    known.exprs = _Values(scope, tensors)
    known.exprs.update({str(index): value for index, value in values.items()})

    result = emit(converters[kind](op=op.table))
    if isinstance(result.ty, relax.TupleType):
        return [emit(result[index]) for index in range(len(op.outputs))]
    return [emit.reshape(result, op.result.shape) if kind == "FULLY_CONNECTED" else result]


def _corrected_input(scope: Scope, op: Operator) -> dict[int, Expr]:
    """TVM 0.27 neither flattens a dense layer's input nor applies softmax's beta."""
    if op.node.operator == "FULLY_CONNECTED" and op.inputs[0].shape[-1] != op.inputs[1].shape[-1]:
        source, depth = op.inputs[0], op.inputs[1].shape[-1]
        flat = scope.emit.reshape(scope[source], (math.prod(source.shape) // depth, depth))
        return {source.index: flat}
    if op.node.operator == "SOFTMAX" and (beta := op.options("SoftmaxOptions").Beta()) != 1:
        source = op.inputs[0]
        return {source.index: scope.emit(scope[source] * relax.const(beta, source.dtype))}
    return {}


class _Values(dict[str, Expr]):
    """Many of TVM's converters take for granted that an input is computed, not a constant."""

    def __init__(self, scope: Scope, tensors: dict[int, Tensor]) -> None:
        self._scope, self._tensors = scope, tensors

    def __missing__(self, name: str) -> Expr:
        return self._scope[self._tensors[int(name)]]


class _Proxy:
    def __init__(self, table: Any, tensors: dict[int, Tensor]) -> None:
        self._table, self._tensors = table, tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


class _WithFolded(_Proxy):
    """Serves the data of a folded tensor as the buffer -1 - its index."""

    def Buffers(self, index: int) -> Any:  # noqa: N802
        if index >= 0:
            return self._table.Buffers(index)
        content = np.frombuffer(np.asarray(self._tensors[-1 - index].data).tobytes(), np.uint8)
        return SimpleNamespace(DataAsNumpy=lambda: content, DataLength=lambda: content.size)


class _NamedByIndex(_Proxy):
    """TVM tells tensors apart by name, but names in a file may be empty or repeated."""

    def __init__(self, table: Any, tensors: dict[int, Tensor], widened: set[int]) -> None:
        super().__init__(table, tensors)
        self._widened = widened

    def Tensors(self, index: int) -> Any:  # noqa: N802
        tensor: Any = _Proxy(self._table.Tensors(index), {})
        if (ours := self._tensors.get(index)) and any(ours.open_axes):
            tensor.ShapeAsNumpy = lambda: np.array(ours.shape, np.int32)
            tensor.Shape = ours.shape.__getitem__
        if ours and ours.is_folded:
            tensor.Buffer = lambda: -1 - index
        tensor.Name = str(index).encode
        tensor.Quantization = lambda: None  # or it would compute in float what are plain codes
        if index in self._widened:
            tensor.Type = lambda: tflite.TensorType.FLOAT32
        return tensor
