"""Operators that pick features and look categories up. Strings have become numbers by now."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.compiler.importers.onnx.classical.scores import as_type, listed, number
from tensorkiln.compiler.importers.onnx.converters import Call
from tensorkiln.compiler.ir.graph import Expr, Tensor, require
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit_one
from tensorkiln.tensors import Array


def feature_extractor(call: Call) -> Tensor:
    builder, (source, places) = call.builder, call.inputs
    source = builder.reshape(source, (1, *source.shape)) if len(source.shape) == 1 else source
    places, axis = builder.reshape(places, (places.count,)), len(source.shape) - 1
    if places.data is None:
        return emit_one(builder, ops.take, source, places, axis)
    wanted = places.data.tolist()
    require(
        wanted and 0 <= min(wanted) <= max(wanted) < source.shape[axis], "an index is out of range"
    )
    if wanted == list(run := range(wanted[0], wanted[-1] + 1)):
        return builder.along(source, axis, run)
    return builder.take(source, wanted, axis)


def mapping_of(attributes: Mapping[str, Any]) -> tuple[Array, Array]:
    """A LabelEncoder's keys, and its values with the default at their end."""
    keys = listed(attributes, "keys_int64s", "keys_floats", "keys_tensor")
    values = listed(attributes, "values_int64s", "values_floats", "values_tensor")
    require(len(keys) == len(values) > 0, "it needs a value for each key")
    dtype = np.dtype(np.float32) if "values_floats" in attributes else values.dtype
    name, usual = ("default_float", -0.0) if dtype.kind == "f" else ("default_int64", -1)
    default = listed(attributes, "default_tensor", name, default=usual)
    return keys, np.append(values, default).astype(dtype)


def label_encoder(call: Call) -> Tensor:
    keys, values = mapping_of(call.attributes)
    places = _places(call, call.inputs[0], keys)
    return emit_one(call.builder, ops.take, Tensor.constant(values), places, 0)


def one_hot_encoder(call: Call) -> Tensor:
    categories = listed(call.attributes, "cats_int64s")
    places = _places(call, as_type(call, call.inputs[0], "int64"), categories)
    every = Tensor.constant(np.arange(len(categories), dtype=np.int32))
    if not call.attributes.get("zeros", 1):  # an unknown category must fail, as a bad index does
        places = emit_one(call.builder, ops.take, every, places, 0)

    def compute(x: Expr, columns: Expr) -> Expr:
        return ops.astype(ops.equal(ops.expand_dims(x, -1), columns), "float32")

    return emit_one(call.builder, compute, places, every)


def _places(call: Call, source: Tensor, keys: Array) -> Tensor:
    """Where each value first is among the keys, or their number if it is none of them."""

    def compute(x: Expr) -> Expr:
        column, wanted = ops.expand_dims(x, -1), number(keys, x)
        is_key = ops.equal(column, wanted)
        if np.isnan(keys).any():
            is_key = ops.logical_or(is_key, ops.logical_and(ops.isnan(column), ops.isnan(wanted)))
        places, beyond = (ops.const(n, "int32") for n in (np.arange(len(keys)), len(keys)))
        return ops.min(ops.where(is_key, places, beyond), -1)

    return emit_one(call.builder, compute, source)
