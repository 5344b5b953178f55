"""What ONNX's own checker and shape inference say of one node."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tensorkiln.compiler.ir.graph import INVALID, Tensor
from tensorkiln.errors import KilnError, UnsupportedError

_MOST_SETTINGS = 64  # elements of a constant that may decide a shape


def output_types(node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> list[onnx.TypeProto]:
    given = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    data = {
        name: onnx.numpy_helper.from_array(x.data)
        for name, x in given.items()
        if isinstance(x, Tensor) and x.data is not None
        if x.count <= _MOST_SETTINGS and x.dtype != "object"
    }
    types = {name: _type(x) for name, x in given.items()}
    schema = onnx.defs.get_schema(node.op_type, opset, domain_of(node))
    return list(onnx.shape_inference.infer_node_outputs(schema, node, types, data).values())


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


def _type(value: Tensor | list[Tensor]) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type(value[0]) if value else onnx.TypeProto())
    code = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return helper.make_tensor_type_proto(code, value.shape)


@contextlib.contextmanager
def refusing_if_invalid(
    node: onnx.NodeProto, inputs: Sequence[Any], opsets: Mapping[str, int]
) -> Iterator[None]:
    """A converter may take a valid node for granted. If it fails on one, the fault is ours.

    ONNX is asked only after a failure, since exporters bend its rules in ways that do no harm.
    """
    try:
        yield
    except KilnError:
        raise
    except Exception as error:
        if _is_valid(node, inputs, opsets):
            raise
        raise UnsupportedError(INVALID) from error


def _is_valid(node: onnx.NodeProto, inputs: Sequence[Any], opsets: Mapping[str, int]) -> bool:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(opsets)
    try:
        if not any(each.HasField("g") for each in node.attribute):  # those name outer values
            onnx.checker.check_node(node, context)
        if onnx.defs.has(node.op_type, domain_of(node)):
            output_types(node, inputs, opsets.get(domain_of(node), 0))
    except (
        onnx.checker.ValidationError,
        onnx.defs.SchemaError,
        onnx.shape_inference.InferenceError,
    ):
        return False
    return True
