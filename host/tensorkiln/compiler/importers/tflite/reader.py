"""Reads a TFLite flatbuffer into plain, checked values."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tflite

from tensorkiln.compiler.importers.graph import Node
from tensorkiln.errors import ModelError, UnsupportedError, summary
from tensorkiln.model_file import MAX_ELEMENTS, MAX_NODES, ModelFile
from tensorkiln.tensors import Array, Shape, TensorSpec

T = TypeVar("T")

# What flatbuffers raises when an offset leads nowhere.
_DAMAGE = (struct.error, IndexError, TypeError, ValueError, AttributeError)
_OPAQUE_TYPES = {"string", "variant", "int4", "bfloat16", "unknown"}


def enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


_TYPES = {code: name.lower() for code, name in enum_names(tflite.TensorType).items()}
_OPERATORS = enum_names(tflite.BuiltinOperator)
_OPTIONS = enum_names(tflite.BuiltinOptions)


@dataclass(eq=False)
class Tensor:
    index: int
    name: str
    dtype: str
    shape: Shape
    scales: Array  # float32: none, one, or one for each channel
    zero_points: Array
    quantized_axis: int
    is_variable: bool
    data: Array | None
    obstacle: str | None  # why no operator can use it
    open_axes: tuple[bool, ...]  # whose sizes in `shape` are placeholders; see open_shapes
    is_folded: bool = False  # its data follows from shapes, and is not in the file

    @property
    def is_quantized(self) -> bool:
        return self.scales.size > 0 and "int" in self.dtype

    @property
    def scale(self) -> float:
        if self.scales.size != 1 or not 0 < self.scales[0] < math.inf:
            raise UnsupportedError(f"tensor {self.name!r} needs exactly one positive scale")
        return float(self.scales[0])

    @property
    def zero_point(self) -> int:
        code = int(self.zero_points[0]) if self.zero_points.size else 0
        if not np.iinfo(self.dtype).min <= code <= np.iinfo(self.dtype).max:
            raise UnsupportedError(f"tensor {self.name!r} has the zero point {code}")
        return code

    def is_quantized_like(self, other: "Tensor") -> bool:
        if not (self.is_quantized and other.is_quantized):
            return self.dtype == other.dtype
        return abs(self.scale - other.scale) <= 1e-6 and self.zero_point == other.zero_point

    @property
    def spec(self) -> TensorSpec:
        if self.is_quantized and self.scales.any():
            return TensorSpec(self.name, self.dtype, self.shape, self.scale, self.zero_point)
        return TensorSpec(self.name, self.dtype, self.shape)


@dataclass(frozen=True)
class Operator:
    node: Node
    is_custom: bool
    operands: list[Tensor | None]  # an optional input that is left out is None
    outputs: list[Tensor]
    table: Any  # the flatbuffer's own view

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.operands if tensor is not None]

    @property
    def result(self) -> Tensor:
        return self.outputs[0]

    def options(self, kind: str) -> Any:
        table = self.table.BuiltinOptions()
        if table is None or _OPTIONS.get(self.table.BuiltinOptionsType()) != kind:
            return None
        options = getattr(tflite, kind)()
        options.Init(table.Bytes, table.Pos)
        return options


@dataclass(frozen=True)
class Subgraph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    model: Any  # the flatbuffer's own views
    table: Any


def read_subgraphs(file: ModelFile) -> list[Subgraph]:
    """The first is the model's own."""
    try:
        model = tflite.Model.GetRootAs(file.data)
        tables = [model.Subgraphs(index) for index in range(model.SubgraphsLength())]
        nodes = sum(table.OperatorsLength() for table in tables)
        if max(nodes, sum(table.TensorsLength() for table in tables) // 8) > MAX_NODES:
            raise ModelError(f"{file.path} is corrupt, or has over {MAX_NODES:,} operators")
        _within(0, len(tables))
        return [_subgraph(file, model, table) for table in tables]
    except _DAMAGE as error:
        raise ModelError(f"{file.path} is truncated or corrupt: {summary(error)}") from None


def _subgraph(file: ModelFile, model: Any, table: Any) -> Subgraph:
    tensors = [_tensor(file, model, table, index) for index in range(table.TensorsLength())]
    return Subgraph(
        _pick(tensors, table.InputsAsNumpy()),
        _pick(tensors, table.OutputsAsNumpy()),
        [_operator(model, table, index, tensors) for index in range(table.OperatorsLength())],
        model,
        table,
    )


def _tensor(file: ModelFile, model: Any, graph: Any, index: int) -> Tensor:
    table = graph.Tensors(index)
    dtype = _TYPES.get(table.Type(), "unknown")
    shape = tuple(int(size) for size in _vector(table.ShapeAsNumpy()))
    if len(shape) > 16 or min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"tensor {index} has the shape {list(shape[:16])}")
    quantization = table.Quantization()
    scales = _vector(quantization.ScaleAsNumpy() if quantization else 0)
    zero_points = _vector(quantization.ZeroPointAsNumpy() if quantization else 0)

    buffer = model.Buffers(_within(table.Buffer(), model.BuffersLength()))
    content = _vector(buffer.DataAsNumpy()).data
    if buffer.Offset() > 1:  # stored behind the flatbuffer
        content = memoryview(file.data)[buffer.Offset() : buffer.Offset() + buffer.Size()]
    data = obstacle = None
    if dtype in _OPAQUE_TYPES:
        obstacle = f"{dtype} tensors are not supported"
    elif table.Sparsity():
        obstacle = "sparse tensors are not supported"
    elif quantization and quantization.DetailsType():
        obstacle = "blockwise and custom quantization are not supported"
    elif (len(content) or 0 in shape) and dtype != "resource" and not table.IsVariable():
        data = np.frombuffer(content, np.dtype(dtype).newbyteorder("<")).reshape(shape)
    axis = quantization.QuantizedDimension() if quantization else 0
    name, is_variable = _text(table.Name()), table.IsVariable()
    signature = _vector(table.ShapeSignatureAsNumpy()).tolist() if data is None else []
    open_axes = tuple(size < 0 for size in signature) if len(signature) == len(shape) else ()
    return Tensor(
        index, name, dtype, shape, scales, zero_points, axis, is_variable, data, obstacle, open_axes
    )


def _operator(model: Any, graph: Any, index: int, tensors: list[Tensor]) -> Operator:
    table = graph.Operators(index)
    code = model.OperatorCodes(_within(table.OpcodeIndex(), model.OperatorCodesLength()))
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    is_custom = number == tflite.BuiltinOperator.CUSTOM
    kind = _text(code.CustomCode()) if is_custom else _OPERATORS.get(number, f"BUILTIN_{number}")
    operands = [
        None if position == -1 else tensors[_within(position, len(tensors))]
        for position in _vector(table.InputsAsNumpy())
    ]
    outputs = _pick(tensors, table.OutputsAsNumpy())
    # An operator goes by its output's name, to which the converter appends all that it fused.
    node = Node(index, kind, outputs[0].name.split(";")[0] if outputs else "")
    return Operator(node, is_custom, operands, outputs, table)


def _pick(items: Sequence[T], indices: Any) -> list[T]:
    return [items[_within(index, len(items))] for index in _vector(indices)]


def _within(index: int, length: int) -> int:
    if not 0 <= index < length:
        raise IndexError(f"index {index} is outside a table of {length}")
    return index


def _vector(value: Array | int) -> Array:
    """The generated accessors give 0 for a vector that is absent."""
    return np.empty(0, np.int32) if isinstance(value, int) else value


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")
