"""Linear classifiers, and support vector machines, which are linear in their kernel's values."""

import functools
import itertools
from dataclasses import replace

import numpy as np

from tensorkiln.compiler.importers.onnx.classical import scores
from tensorkiln.compiler.importers.onnx.classical.scores import listed, number
from tensorkiln.compiler.importers.onnx.converters import Call
from tensorkiln.compiler.ir import operators
from tensorkiln.compiler.ir.classical import Coupling, OneVsOne
from tensorkiln.compiler.ir.graph import Expr, Tensor, require
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit_one
from tensorkiln.tensors import Array

_LEAST_CHANCE = 1e-7
_MOST_MULTIPLICATIONS = 8  # that a power is spelled as


def linear_classifier(call: Call) -> list[Tensor]:
    rows, classes = scores.rows_of(call), len(scores.class_labels(call))
    weights = _vectors(call, "coefficients", rows)
    sums = _dense(call, rows, weights, listed(call.attributes, "intercepts", default=0))
    if len(weights) == 1 and classes == 2:
        return [scores.second_class_above(call, sums, 0), scores.for_both_classes(call, sums, True)]
    require(len(weights) == classes, "its coefficients do not match its classes")
    return [scores.best_class(call, sums), scores.transformed(call, sums)]


def svm_classifier(call: Call) -> list[Tensor]:
    counts, classes = listed(call.attributes, "vectors_per_class"), len(scores.class_labels(call))
    require(len(counts) == classes > 1, "it needs the support vectors of two classes or more")
    margins, winners = _one_vs_one(call, counts.tolist())
    if len(call.attributes.get("prob_a", [])):
        results = scores.transformed(call, _probabilities(call, margins, classes))
    elif classes == 2:
        results = scores.for_both_classes(call, margins, scores.transform_of(call) != "NONE")
    else:
        results = scores.transformed(call, margins)
    return [scores.labelled(call, winners), results]


def svm_regressor(call: Call) -> Tensor:
    if count := call.attributes.get("n_supports", 0):
        value, _ = _one_vs_one(call, [count, 0])
    else:
        rows = scores.rows_of(call)
        value = _dense(
            call, rows, _vectors(call, "coefficients", rows), listed(call.attributes, "rho")
        )
    if call.attributes.get("one_class"):
        value = emit_one(
            call.builder, lambda x: ops.where(x > number(0, x), number(1, x), number(-1, x)), value
        )
    return scores.transformed(call, value)


def distances(call: Call) -> Tensor:
    metric = call.attributes.get("metric", b"sqeuclidean").decode()
    require(metric in ("euclidean", "sqeuclidean"), f"the metric {metric} is not supported")
    squares = _squared_distances(call, *call.inputs)
    return emit_one(call.builder, ops.sqrt, squares) if metric == "euclidean" else squares


def _vectors(call: Call, name: str, rows: Tensor) -> Array:
    values, features = listed(call.attributes, name).astype(np.float32), rows.shape[1]
    require(
        values.size and values.size % features == 0, f"its {name} do not suit {features} features"
    )
    return values.reshape(-1, features)


def _dense(call: Call, rows: Tensor, weights: Array, bias: Array) -> Tensor:
    require(bias.size in (1, len(weights)), "its offsets do not match its coefficients")
    constants = weights, np.broadcast_to(bias, len(weights))
    inputs = [rows, *(Tensor.constant(each.astype(np.float32)) for each in constants)]
    return call.builder.add(operators.Dense(), inputs, rows.like((rows.shape[0], len(weights))))


def _squared_distances(call: Call, rows: Tensor, vectors: Tensor) -> Tensor:
    """From the differences. Products would be faster, but cancel where features are large."""
    rows = call.builder.reshape(rows, (rows.shape[0], 1, rows.shape[1]))
    return emit_one(call.builder, lambda a, b: ops.sum(ops.square(a - b), 2), rows, vectors)


def _kernel_values(call: Call, kind: str, rows: Tensor, vectors: Array) -> Tensor:
    require(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"there is no kernel {kind}")
    gamma, offset, degree = listed(call.attributes, "kernel_params", default=[0, 0, 0])
    if kind == "LINEAR":
        return _dense(call, rows, vectors, np.zeros(1))
    if kind == "RBF":
        squares = _squared_distances(call, rows, Tensor.constant(vectors))
        return emit_one(call.builder, lambda x: ops.exp(x * number(-gamma, x)), squares)

    def power(x: Expr) -> Expr:
        if degree in range(1, _MOST_MULTIPLICATIONS + 1):
            return functools.reduce(ops.multiply, [x] * int(degree))
        return ops.power(x, number(degree, x))

    products = _dense(call, rows, vectors * gamma, np.array(offset))
    return emit_one(call.builder, power if kind == "POLY" else ops.tanh, products)


def _one_vs_one(call: Call, counts: list[int]) -> tuple[Tensor, ...]:
    rows, kind = scores.rows_of(call), call.attributes.get("kernel_type", b"LINEAR").decode()
    vectors, others = _vectors(call, "support_vectors", rows), len(counts) - 1
    coefficients, offsets = (
        listed(call.attributes, name).astype(np.float32) for name in ("coefficients", "rho")
    )
    sizes = len(vectors), coefficients.size, offsets.size
    fits = sizes == (sum(counts), others * sum(counts), others * len(counts) // 2)
    require(fits and min(counts) >= 0, "its coefficients and rho do not match its support vectors")
    layer = OneVsOne(rows.shape[0], tuple(counts), coefficients.reshape(others, -1), offsets)
    if kind == "LINEAR" and offsets.size < len(vectors):
        layer, vectors = _with_one_vector_for_each_pair(layer, vectors)
    results = layer.results
    call.builder.add(layer, [_kernel_values(call, kind, rows, vectors)], *results)
    return results


def _with_one_vector_for_each_pair(layer: OneVsOne, vectors: Array) -> tuple[OneVsOne, Array]:
    """Under a linear kernel, the weighted sum of a pair's vectors does the work of them all."""
    classes, ends = len(layer.vectors), np.cumsum(layer.vectors[:-1])
    weights = np.split(layer.coefficients.astype(np.float64), ends, axis=1)
    sums = list(map(np.matmul, weights, np.split(vectors, ends)))
    pairs = list(itertools.combinations(range(classes), 2))
    picks = np.eye(classes - 1, dtype=np.float32)[:, [b - 1 for _, b in pairs]]
    layer = replace(layer, vectors=tuple(range(classes))[::-1], coefficients=picks)
    return layer, np.array([sums[a][b - 1] + sums[b][a] for a, b in pairs])


def _probabilities(call: Call, margins: Tensor, classes: int) -> Tensor:
    gains, offsets = (listed(call.attributes, name) for name in ("prob_a", "prob_b"))

    def chances(x: Expr) -> Expr:
        chance = ops.sigmoid(x * number(-gains, x) - number(offsets, x))
        return ops.clip(chance, _LEAST_CHANCE, 1 - _LEAST_CHANCE)

    layer = Coupling(margins.shape[0], classes)
    return call.builder.layer(layer, [emit_one(call.builder, chances, margins)])
