"""What classifiers and regressors share: rows of features in, and scores and labels out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from tensorkiln.compiler.importers.onnx.converters import Call
from tensorkiln.compiler.ir.graph import Expr, Tensor, require
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit_one
from tensorkiln.errors import UnsupportedError
from tensorkiln.tensors import Array


def listed(attributes: Mapping[str, Any], *names: str, default: Any = None) -> Array:
    """The first of these attributes that is there, be it a list or a tensor."""
    value = next((attributes[name] for name in names if name in attributes), default)
    if value is None:
        raise UnsupportedError(f"its attribute {names[0]} is missing")
    is_tensor = isinstance(value, onnx.TensorProto)
    return np.ravel(onnx.numpy_helper.to_array(value) if is_tensor else value)


def number(value: Any, like: Expr) -> Expr:
    dtype = str(like.ty.dtype)
    return ops.const(np.asarray(value, dtype), dtype)


def as_type(call: Call, value: Tensor, dtype: str) -> Tensor:
    return emit_one(call.builder, ops.astype, value, dtype)


def rows_of(call: Call, dtype: str = "float32") -> Tensor:
    source = call.inputs[0]
    require(len(source.shape) in (1, 2) and source.count, "its input must be rows of features")
    return as_type(call, call.builder.reshape(source, (1, *source.shape)[-2:]), dtype)


def class_labels(call: Call) -> Array:
    labels = listed(call.attributes, "classlabels_int64s", "classlabels_ints")
    return labels.astype(np.int64)


def labelled(call: Call, places: Tensor) -> Tensor:
    """The labels of the classes at these places, one for each row."""
    labels, places = class_labels(call), call.builder.reshape(places, (places.count,))
    if np.array_equal(labels, np.arange(len(labels))):
        return as_type(call, places, "int64")
    return emit_one(
        call.builder, ops.take, Tensor.constant(labels), as_type(call, places, "int32"), 0
    )


def best_class(call: Call, scores: Tensor) -> Tensor:
    return labelled(call, emit_one(call.builder, ops.argmax, scores, 1))


def second_class_above(call: Call, score: Tensor, threshold: float) -> Tensor:
    return labelled(call, emit_one(call.builder, lambda x: x > number(threshold, x), score))


def transform_of(call: Call) -> str:
    name = call.attributes.get("post_transform", 0)
    if isinstance(name, int):  # as TreeEnsemble has it
        name = (b"NONE", b"SOFTMAX", b"LOGISTIC", b"SOFTMAX_ZERO", b"PROBIT")[name]
    is_known = name in (b"NONE", b"SOFTMAX", b"LOGISTIC")
    require(is_known, f"the post_transform {name.decode()} is not supported")
    return str(name.decode())


def transformed(call: Call, scores: Tensor) -> Tensor:
    if (name := transform_of(call)) == "NONE":
        return scores
    reason = "ONNX Runtime ignores it there, and the specification does not"
    require(scores.shape[1] > 1, f"the post_transform {name} of one score is ambiguous: {reason}")
    return emit_one(call.builder, ops.sigmoid if name == "LOGISTIC" else ops.softmax, scores)


def for_both_classes(call: Call, score: Tensor, is_share: bool) -> Tensor:
    """From the second class's score. The first has the rest of a share, or else the opposite."""

    def compute(x: Expr) -> Expr:
        both = x * number([-1, 1], x)
        if transform_of(call) == "LOGISTIC":
            return ops.sigmoid(both)
        return both + number([1, 0], x) if is_share else both

    return emit_one(call.builder, compute, score)
