"""LSTM, GRU and RNN, each as a loop over time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from tvm import relax

from tensorkiln.compiler.importers.emitter import Emitter, dtype_of, require, shape_of
from tensorkiln.compiler.importers.graph import Expr, constant, value_of
from tensorkiln.compiler.importers.onnx.expansions import attributes_of
from tensorkiln.tensors import Array

_ACTIVATIONS = {b"relu": relax.op.nn.relu, b"sigmoid": relax.op.sigmoid, b"tanh": relax.op.tanh}


@dataclass(frozen=True)
class _Direction:
    """One direction's share of the node's inputs, by gate."""

    forward: list[Expr]
    recurrent: list[Expr]
    biases: list[Expr]  # those of the input, then those of the state
    peepholes: list[Expr]
    activations: list[Callable[[Expr], Expr]]
    attributes: dict[str, Any]

    def from_input(self, gate: int, x: Expr) -> Expr:
        return relax.op.matmul(x, self.forward[gate]) + self.biases[gate]

    def from_state(self, gate: int, h: Expr) -> Expr:
        return relax.op.matmul(h, self.recurrent[gate]) + self.biases[len(self.forward) + gate]

    def activate(self, which: int, value: Expr) -> Expr:
        clip = self.attributes.get("clip")
        return self.activations[which](relax.op.clip(value, -clip, clip) if clip else value)


def _rnn(d: _Direction, emit: Emitter, x: Expr, h: Expr) -> list[Expr]:
    return [emit(d.activate(0, d.from_input(0, x) + d.from_state(0, h)))]


def _gru(d: _Direction, emit: Emitter, x: Expr, h: Expr) -> list[Expr]:
    update, reset = (emit(d.activate(0, d.from_input(g, x) + d.from_state(g, h))) for g in (0, 1))
    is_late = d.attributes.get("linear_before_reset")
    remembered = reset * d.from_state(2, h) if is_late else d.from_state(2, reset * h)
    news = emit(d.activate(1, d.from_input(2, x) + remembered))
    return [emit(news + update * (h - news))]


def _lstm(d: _Direction, emit: Emitter, x: Expr, h: Expr, c: Expr) -> list[Expr]:
    def gate(index: int, cell: Expr) -> Expr:
        total = d.from_input(index, x) + d.from_state(index, h)
        return emit(d.activate(0, total + d.peepholes[index] * cell if d.peepholes else total))

    admit, news = gate(0, c), d.activate(1, d.from_input(3, x) + d.from_state(3, h))
    kept = c - admit * c if d.attributes.get("input_forget") else gate(2, c) * c
    c = emit(kept + admit * news)
    return [emit(gate(1, c) * d.activations[2](c)), c]


# The step, the count of gates, and the default activations.
CELLS: dict[str, tuple[Callable[..., list[Expr]], int, list[bytes]]] = {
    "GRU": (_gru, 3, [b"sigmoid", b"tanh"]),
    "LSTM": (_lstm, 4, [b"sigmoid", b"tanh", b"tanh"]),
    "RNN": (_rnn, 1, [b"tanh"]),
}


def convert_recurrent(emit: Emitter, node: onnx.NodeProto, inputs: list[Expr]) -> list[Expr]:
    x, _, recurrent, _, lengths, *initial, _ = [*inputs, *[None] * 8][:8]
    attributes, (directions, _, units) = attributes_of(node), shape_of(recurrent)
    batch_first = attributes.get("layout", 0)
    x = _swapped(emit, x) if batch_first else x
    turns, batch, _ = shape_of(x)
    full = lengths is None or np.all(value_of(lengths) == turns)
    require(full, "sequence_lens must be constant, and the whole length")
    zeros = constant(np.zeros((directions, batch, units), dtype_of(x)))
    initial = initial if node.op_type == "LSTM" else initial[:1]
    initial = [zeros if v is None else _swapped(emit, v) if batch_first else v for v in initial]

    by_direction = []
    for index in range(directions):
        is_reversed = index == 1 or attributes.get("direction") == b"reverse"
        states = [emit(relax.op.take(v, constant(np.array(index)), 0)) for v in initial]
        by_direction.append(_run(emit, node, inputs, index, x, states, is_reversed))
    sequence, *finals = (
        _stacked(emit, list(values), axis=int(kind == 0))
        for kind, values in enumerate(zip(*by_direction, strict=True))
    )
    if batch_first:
        return [
            emit(relax.op.permute_dims(sequence, [2, 0, 1, 3])),
            *(_swapped(emit, v) for v in finals),
        ]
    return [sequence, *finals]


def _run(
    emit: Emitter,
    node: onnx.NodeProto,
    inputs: list[Expr],
    index: int,
    x: Expr,
    states: list[Expr],
    is_reversed: bool,
) -> list[Expr]:
    """One direction: its sequence, and then its last states."""
    (step, gates, defaults), attributes = CELLS[node.op_type], attributes_of(node)
    names = [name.lower() for name in attributes.get("activations", defaults * 2)]
    require(set(names) <= _ACTIVATIONS.keys(), "only Relu, Sigmoid and Tanh are supported")
    _, forward, recurrent, bias, *_, peepholes = [*inputs, *[None] * 8][:8]
    if bias is None:
        bias = constant(np.zeros((2, 2 * shape_of(forward)[1]), dtype_of(x)))
    parts = [(forward, gates), (recurrent, gates), (bias, 2 * gates), (peepholes, 3)]
    groups = [_by_gate(emit, value, index, count) for value, count in parts]
    computed = [value for group in groups for value in group if value_of(value) is None]

    def body(inner: Emitter, turn: Expr, carried: list[Expr], given: list[Expr]) -> Any:
        passed = iter(given[1:])
        a, b, c, d = (
            [next(passed) if value_of(v) is None else v for v in group] for group in groups
        )
        activations = [_ACTIVATIONS[name] for name in names[index * len(defaults) :]]
        direction = _Direction(a, b, c, d, activations, attributes)
        following = step(direction, inner, inner(relax.op.take(given[0], turn, 0)), *carried)
        return following, following[:1]

    ordered = emit(relax.op.flip(x, 0)) if is_reversed else x
    finals, (sequence,) = emit.loop(shape_of(x)[0], states, [ordered, *computed], body)
    return [emit(relax.op.flip(sequence, 0)) if is_reversed else sequence, *finals]


def _by_gate(emit: Emitter, value: Expr, direction: int, count: int) -> list[Expr]:
    """One direction's part of an input, cut by gate, with matrices transposed."""
    if value is None:
        return []
    data: Array | None = value_of(value)
    if data is not None:
        return [constant(part.T) for part in np.split(data[direction], count)]
    own = emit(relax.op.take(value, constant(np.array(direction)), 0))
    size = shape_of(own)[0] // count
    parts = (relax.op.strided_slice(own, [0], [i * size], [(i + 1) * size]) for i in range(count))
    return [emit(relax.op.permute_dims(part)) for part in parts]


def _stacked(emit: Emitter, values: list[Expr], axis: int) -> Expr:
    parts = [emit(relax.op.expand_dims(value, axis)) for value in values]
    return emit(relax.op.concat(parts, axis)) if len(parts) > 1 else parts[0]


def _swapped(emit: Emitter, value: Expr) -> Expr:
    return emit(relax.op.permute_dims(value, [1, 0, 2]))
