"""The elements of a TFLite constant, which may be packed in four bits or stored sparsely."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as tflite

from tensorkiln.compiler.ir import budget
from tensorkiln.tensors import Array, Shape

_INDEX_VECTORS = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}


def decoded(content: memoryview, dtype: str, shape: Shape, sparsity: Any) -> Array:
    if dtype == "int4":
        pairs = np.frombuffer(content, np.int8)
        values = np.stack([pairs << 4 >> 4, pairs >> 4], axis=1).ravel()[: math.prod(shape)]
    else:
        values = np.frombuffer(content, np.dtype(dtype).newbyteorder("<"))
    return _dense(values, shape, sparsity) if sparsity else values.reshape(shape)


def _dense(values: Array, shape: Shape, sparsity: Any) -> Array:
    """The axes are cut into blocks and put in some order. Each level is then dense, or CSR."""
    budget.spend(math.prod(shape))
    order = sparsity.TraversalOrderAsNumpy().tolist()
    blocked = [sparsity.BlockMap(index) for index in range(sparsity.BlockMapLength())]
    places = np.zeros((1, 0), np.int64)  # of each stored element, at the levels so far
    for level in map(sparsity.DimMetadata, range(len(order))):
        if level.Format() == tflite.DimensionType.DENSE:
            budget.spend(len(places) * level.DenseSize())
            counts, indices = level.DenseSize(), np.tile(np.arange(level.DenseSize()), len(places))
        else:
            segments, indices = _vectors(level)
            counts = np.diff(segments).clip(0, len(indices))
        places = np.column_stack([np.repeat(places, counts, axis=0), indices])
    at = list(places.T[np.argsort(order)])
    for inner, axis in enumerate(blocked, len(shape)):
        at[axis] = at[axis] * sparsity.DimMetadata(order.index(inner)).DenseSize() + at[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(at[: len(shape)])] = values[: len(places)]
    return dense


def _vectors(level: Any) -> Iterator[Array]:
    for kind, table in (
        (level.ArraySegmentsType(), level.ArraySegments()),
        (level.ArrayIndicesType(), level.ArrayIndices()),
    ):
        vector = _INDEX_VECTORS[kind]()
        vector.Init(table.Bytes, table.Pos)
        yield vector.ValuesAsNumpy().astype(np.int64)
