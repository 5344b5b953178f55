"""How often a WHILE turns, found by running its counters at compile time."""

from typing import Any

import numpy as np

from tensorkiln.compiler.importers.tflite.reader import Subgraph
from tensorkiln.errors import UnsupportedError

MAX_TURNS = 100_000
_COUNTING = {
    "ADD": np.add,
    "EQUAL": np.equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "MUL": np.multiply,
    "NOT_EQUAL": np.not_equal,
    "SUB": np.subtract,
}


def trip_count(condition: Subgraph, body: Subgraph, initial: list[Any]) -> int:
    """`initial` has None for what is not a constant."""
    values = initial
    for turn in range(MAX_TURNS):
        (goes_on,) = _evaluate(condition, values)
        if goes_on is None:
            raise UnsupportedError("its trip count must be known at compile time")
        if not goes_on:
            return turn
        values = _evaluate(body, values)
    raise UnsupportedError(f"it turns more than {MAX_TURNS:,} times")


def _evaluate(subgraph: Subgraph, inputs: list[Any]) -> list[Any]:
    values = {tensor.index: value for tensor, value in zip(subgraph.inputs, inputs, strict=True)}
    for op in subgraph.operators:
        if op.kind in _COUNTING and not any(t.is_quantized for t in op.inputs):
            operands: list[Any] = [values.get(tensor.index, tensor.data) for tensor in op.inputs]
            if all(operand is not None and operand.size == 1 for operand in operands):
                values[op.result.index] = _COUNTING[op.kind](*operands)
    return [values.get(tensor.index, tensor.data) for tensor in subgraph.outputs]
