"""Layers of models other than neural networks: trees and support vector machines."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.compiler.ir.graph import Tensor
from tensorkiln.compiler.ir.layers import Layer, Tensors
from tensorkiln.tensors import Array


class Split(NamedTuple):
    """`low` and `high` are the index of another split, or the complement (~) of a leaf's."""

    feature: int
    threshold: float
    equal_is_low: bool
    nan_is_low: bool
    low: int
    high: int


class Tree(NamedTuple):
    splits: list[Split]  # the root, and all that it leads to
    leaves: Array  # [leaf, target], for the targets from `first_target` on
    first_target: int


@dataclass(frozen=True, eq=False)
class Forest(Layer):
    """For each row of features, the sum of the leaves that it reaches, in the trees' order."""

    dtype: str
    rows: int
    features: int
    targets: int
    trees: list[Tree]

    @property
    def operands(self) -> Tensors:
        return (Tensor(self.dtype, (self.rows, self.features)),)

    @property
    def results(self) -> Tensors:
        return (Tensor(self.dtype, (self.rows, self.targets)),)


@dataclass(frozen=True, eq=False)
class OneVsOne(Layer):
    """From an SVM's kernel values, a score for each pair of classes, and the class that wins most.

    A score above 0 is a win for the first of the pair.
    """

    rows: int
    vectors: tuple[int, ...]  # how many each class has
    coefficients: Array  # [which of the other classes, vector]
    offsets: Array  # [pair]

    @property
    def operands(self) -> Tensors:
        return (Tensor("float32", (self.rows, sum(self.vectors))),)

    @property
    def results(self) -> Tensors:
        return Tensor("float32", (self.rows, self.offsets.size)), Tensor("int32", (self.rows,))

    @property
    def multiply_adds(self) -> int:
        return self.rows * int(self.coefficients.size)


@dataclass(frozen=True)
class Coupling(Layer):
    """Each class's probability, from that of the first class within each pair."""

    rows: int
    classes: int

    @property
    def operands(self) -> Tensors:
        return (Tensor("float32", (self.rows, self.classes * (self.classes - 1) // 2)),)

    @property
    def results(self) -> Tensors:
        return (Tensor("float32", (self.rows, self.classes)),)
