"""Layers that go along one axis of a tensor, which they see as [outer, length, inner]."""

from dataclasses import dataclass

from tensorkiln.compiler.ir.graph import Tensor
from tensorkiln.compiler.ir.layers import Layer, Tensors


@dataclass(frozen=True)
class Scan(Layer):
    dtype: str
    outer: int
    length: int
    inner: int

    @property
    def operands(self) -> Tensors:
        return (Tensor(self.dtype, (self.outer, self.length, self.inner)),)


@dataclass(frozen=True)
class RunningSum(Scan):
    exclusive: bool
    reverse: bool

    @property
    def results(self) -> Tensors:
        return self.operands


@dataclass(frozen=True)
class Top(Scan):
    """The first `count` values in order, and their places. Of equal ones the earlier is first."""

    count: int
    largest: bool
    index_dtype: str

    @property
    def results(self) -> Tensors:
        shape = self.outer, self.count, self.inner
        return Tensor(self.dtype, shape), Tensor(self.index_dtype, shape)
