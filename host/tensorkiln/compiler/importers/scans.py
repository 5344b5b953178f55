"""Running sums and ranking, which TVM can only hand to its runtime.

Each result is one reduction over the axis, so the time goes with the square of its length.
"""

from typing import Any

from tvm import relax, te, tirx

from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Tensor, require
from tensorkiln.compiler.ir.relax_bridge import emit, emit_te


def running_sum(
    builder: Builder, value: Tensor, axis: int, exclusive: bool, reverse: bool
) -> Tensor:
    axis = _counted_from_front(value, axis)

    def compute(x: Any) -> Any:
        other = te.reduce_axis((0, x.shape[axis]), "other")

        def element(*at: Any) -> Any:
            distance = other - at[axis] if reverse else at[axis] - other
            term = x[_moved(at, axis, other)]
            return te.sum(
                tirx.Select(distance >= int(exclusive), term, tirx.const(0, str(x.dtype))), other
            )

        return te.compute(x.shape, element, "running_sum")

    total: Tensor = emit_te(builder, compute, value)
    return total


def top(builder: Builder, value: Tensor, count: int, axis: int, largest: bool) -> list[Tensor]:
    """The values in order, and their int64 indices. Of equal values the earlier comes first."""
    axis, shape = _counted_from_front(value, axis), value.shape
    require(0 < count <= shape[axis], "k is out of range")

    def ranks(x: Any) -> Any:
        other = te.reduce_axis((0, shape[axis]), "other")

        def element(*at: Any) -> Any:
            own, rival = x[at], x[_moved(at, axis, other)]
            wins = rival > own if largest else rival < own
            is_ahead = tirx.any(wins, tirx.all(rival == own, other < at[axis]))
            return te.sum(is_ahead.astype("int32"), other)

        return te.compute(x.shape, element, "ranks")

    def places(rank: Any) -> Any:
        other = te.reduce_axis((0, shape[axis]), "other")

        def element(*at: Any) -> Any:
            is_it = rank[_moved(at, axis, other)] == at[axis].astype("int32")
            return te.max(is_it.astype("int32") * other.var.astype("int32"), other)

        return te.compute(_moved(shape, axis, count), element, "places")

    found = emit_te(builder, places, emit_te(builder, ranks, value))
    indices = emit(builder, relax.op.astype, found, "int64")
    return [emit(builder, relax.op.gather_elements, value, indices, axis), indices]


def _counted_from_front(value: Tensor, axis: int) -> int:
    rank = len(value.shape)
    require(-rank <= axis < rank, "its axis is out of range")
    return axis % rank


def _moved(at: tuple[Any, ...], axis: int, to: Any) -> tuple[Any, ...]:
    return (*at[:axis], to, *at[axis + 1 :])
