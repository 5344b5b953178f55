"""A quantized ONNX tensor as the kernels hold it: int8 codes, in whatever order suits them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from tvm import relax

from tensorkiln.compiler.importers.emitter import Emitter, shape_of
from tensorkiln.compiler.importers.graph import Expr
from tensorkiln.compiler.importers.layers import Codes, Limits
from tensorkiln.tensors import Array, Shape


@dataclass(frozen=True)
class Coded:
    """Transposing or reshaping it changes only `places`. Nothing moves until it must."""

    stored: Expr
    places: Array  # in ONNX's shape: where each element is in `stored`
    ordered: Expr  # the same codes in ONNX's order, which is dead code unless something reads it
    scale: float = 1.0
    zero_point: int = 0  # of the int8 codes; uint8 is held less 128

    @classmethod
    def plain(cls, value: Expr) -> Self:
        return cls(value, _counting(shape_of(value)), value)

    @classmethod
    def channels_last(cls, emit: Emitter, value: Expr) -> Self:
        last = len(shape_of(value)) - 1
        return cls.plain(value).transposed(emit, [0, last, *range(1, last)])

    @property
    def shape(self) -> Shape:
        return self.places.shape

    def transposed(self, emit: Emitter, order: Sequence[int]) -> Self:
        ordered = emit(relax.op.permute_dims(self.ordered, order))
        places = self.places.transpose(order)
        if not _is_transposition(places.ravel()):  # a reshape has cut across the stored axes
            return replace(self, stored=ordered, places=_counting(places.shape), ordered=ordered)
        return replace(self, places=places, ordered=ordered)

    def reshaped(self, emit: Emitter, shape: Shape) -> Self:
        return replace(
            self, places=self.places.reshape(shape), ordered=emit.reshape(self.ordered, shape)
        )

    def in_order(self, emit: Emitter) -> Expr:
        is_so = np.array_equal(self.places, _counting(self.shape))
        return emit.reshape(self.stored, self.shape) if is_so else self.ordered

    def with_channels_last(self, emit: Emitter) -> Expr:
        return self.transposed(emit, [0, *range(2, len(self.shape)), 1]).in_order(emit)

    def like(self, emit: Emitter, value: Expr) -> "Coded":
        """Other codes, which are stored in the same order as these."""
        if np.array_equal(self.places, _counting(self.shape)):
            return Coded.plain(emit.reshape(value, self.shape))
        # A transposition is all that `places` can be, once its axes are split where it jumps.
        sizes, strides = _axes(self.places.ravel())
        order = np.argsort(strides)[::-1].tolist()
        stored = Coded.plain(emit.reshape(value, [sizes[axis] for axis in order]))
        return stored.transposed(emit, np.argsort(order).tolist()).reshaped(emit, self.shape)


@dataclass(frozen=True)
class Pending:
    """A float result that integer kernels can give, once it is known how it is to be quantized."""

    compute: Callable[[float, Codes], Coded]
    limits: Limits = (-np.inf, np.inf)

    def then(self, change: Callable[[Coded], Coded]) -> "Pending":
        return Pending(lambda scale, codes: change(self.compute(scale, codes)), self.limits)


def _counting(shape: Shape) -> Array:
    return np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)


def _is_transposition(places: Array) -> bool:
    sizes, strides = _axes(places)
    if math.prod(sizes) != len(places):
        return False
    order = np.argsort(strides)[::-1]
    stored = _counting(tuple(sizes[axis] for axis in order))
    return np.array_equal(stored.transpose(np.argsort(order)).ravel(), places)


def _axes(places: Array) -> tuple[list[int], list[int]]:
    """The sizes and strides, outermost first, that enumerate `places`."""
    sizes: list[int] = []
    strides: list[int] = []
    while len(places) > 1:
        jumps = np.flatnonzero(np.diff(places) != places[1])
        sizes.insert(0, int(jumps[0]) + 1 if len(jumps) else len(places))
        strides.insert(0, int(places[1]))
        places = places[:: sizes[0]]
    return sizes, strides
