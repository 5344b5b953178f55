"""A run that is abandoned must leave the state as it was, so the state is written last."""

from dataclasses import replace

from tensorkiln.compiler.kernels.portable.data_movement import Copy
from tensorkiln.compiler.kernels.program import Program, Step, Unit, buffers_written


def commits(program: Program) -> list[Unit]:
    """The steps that copy new values into the state."""
    states = {buffer for _, buffer in program.states}
    copies = (u for u in program.units if isinstance(u, Step) and isinstance(u.layer, Copy))
    return [step for step in copies if states.issuperset(buffers_written(step))]


def with_commits_last(program: Program) -> Program:
    last = commits(program)
    return replace(program, units=[*(unit for unit in program.units if unit not in last), *last])
