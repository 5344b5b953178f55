"""What recurrent operators are built from."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Tensor
from tensorkiln.compiler.ir.relax_bridge import emit


def over_time(
    builder: Builder,
    sequence: Tensor,
    time_axis: int,
    states: Sequence[Tensor],
    step: Callable[..., list[Tensor]],
    invariant: Sequence[Tensor] = (),
) -> list[Tensor]:
    """`step` takes a builder, one item, the states and the invariant values, and gives the next
    states. Returns the sequence of the first state's values, and then the last states."""

    def body(inner: Builder, turn: Tensor, carried: list[Tensor], given: list[Tensor]) -> Any:
        item = emit(inner, relax.op.take, given[0], turn, time_axis)
        following = step(inner, item, *carried, *given[1:])
        return following, following[:1]

    turns = sequence.shape[time_axis]
    finals, (outputs,) = builder.loop(turns, states, [sequence, *invariant], body)
    return [builder.transpose(outputs, (1, 0, 2)) if time_axis else outputs, *finals]


def with_newest(builder: Builder, memory: Tensor, newest: Tensor) -> Tensor:
    """Shifts a value in at the end of each row of the memory."""
    *rows, length = memory.shape
    column = builder.reshape(newest, (*rows, 1))
    if length == 1:
        return column
    return builder.concatenate([builder.along(memory, -1, range(1, length)), column], -1)
