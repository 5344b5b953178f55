"""Loads a TFLite file into the mutable objects of LiteRT's schema, and saves them."""

from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tensorkiln.errors import ModelError
from tensorkiln.model_file import ModelFile
from tensorkiln.tensors import Array

Type = schema.TensorType
_OPERATORS: dict[int, str] = {
    code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()
}


def load(file: ModelFile) -> Any:
    try:
        model = schema.ModelT.InitFromPackedBuf(file.data, 0)
        for buffer in model.buffers:
            if buffer.offset > 1:  # stored after the flatbuffer, where saving would lose it
                buffer.data = np.frombuffer(file.data, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        # An operator's code has two fields. Some tools write only one, and some read only one.
        for code in model.operatorCodes or []:
            code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        for graph in model.subgraphs:
            graph.tensors, graph.operators = graph.tensors or [], graph.operators or []
            for each in (graph, *graph.operators):
                each.inputs, each.outputs = integers(each.inputs), integers(each.outputs)
    except Exception:  # the generated reader validates nothing, so damage can raise anything
        raise ModelError(f"{file.path} is a damaged TFLite file") from None
    return model


def saved(like: ModelFile, model: Any) -> ModelFile:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return replace(like, data=bytes(builder.Output()))


def integers(vector: Any) -> list[int]:
    return [] if vector is None else [int(each) for each in vector]


def kind(model: Any, operator: Any) -> str:
    return _OPERATORS.get(model.operatorCodes[operator.opcodeIndex].builtinCode, "CUSTOM")


def name(tensor: Any) -> str:
    """Exporters join the names of fused operators with semicolons. This is the first."""
    return str((tensor.name or b"").decode(errors="replace").split(";")[0])


def scales(tensor: Any) -> Array:
    """Empty unless the tensor is quantized."""
    found = tensor.quantization and tensor.quantization.scale
    is_float = tensor.type in (Type.FLOAT32, Type.FLOAT16)
    return np.asarray([] if found is None or is_float else found, np.float32)


def is_constant(model: Any, tensor: Any) -> bool:
    data = model.buffers[tensor.buffer].data
    return data is not None and len(data) > 0


def add_tensor(graph: Any, tensor: Any) -> int:
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def add_buffer(model: Any, data: Array) -> int:
    model.buffers.append(schema.BufferT(np.frombuffer(data.tobytes(), np.uint8)))
    return len(model.buffers) - 1


def new_operator(model: Any, operator: str, inputs: list[int], outputs: list[int]) -> Any:
    code = getattr(schema.BuiltinOperator, operator)
    model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
    return schema.OperatorT(len(model.operatorCodes) - 1, inputs, outputs)


def with_entry(file: ModelFile, key: str, data: bytes) -> ModelFile:
    """A copy with this entry in its metadata."""
    model = load(file)
    others = [entry for entry in model.metadata or [] if entry.name != key.encode()]
    buffer = add_buffer(model, np.frombuffer(data, np.uint8))
    model.metadata = [*others, schema.MetadataT(key, buffer)]
    return saved(file, model)
