"""Puts places into a kernel at which a step may end, so many estimated cycles apart."""

from typing import Any

from tvm import tirx

from tensorkiln.compiler.kernels.effort import Effort
from tensorkiln.compiler.kernels.program import Helper

_PAUSE = "kiln.pause"
FRAME_WORDS = 32  # for a kernel's variables while it pauses. With more alive, it goes on.

PAUSES = Helper(
    "pauses",
    """\
/* Whether the step ends here, since the next stretch might not fit into what is left of it. */
$inline bool $self(${NAME}_OWN *own, int32_t pause) {
    own->left -= own->costs[own->place + pause];
    own->pause = pause;
    return own->left < 0;
}""",
)
PAUSED = Helper(
    "paused",
    """\
$inline int $self(int status) {
    return status ? status : ${NAME}_MORE;
}""",
)


def is_pause(statement: Any) -> bool:
    arguments = getattr(statement.value, "args", None)
    return bool(arguments) and getattr(statement.value.args[0], "value", None) == _PAUSE


def with_pauses(body: Any, effort: Effort, spacing: float) -> Any:
    """Where the input decides the way, each way starts with a pause, and so has its own cost."""
    return _Cutter(effort, spacing).cut(body)


def _after_pause(*statements: Any) -> Any:
    return tirx.stmt_seq(tirx.Evaluate(tirx.call_extern("void", _PAUSE)), *statements)


class _Cutter:
    def __init__(self, effort: Effort, spacing: float) -> None:
        self._effort, self._spacing = effort, spacing

    def cut(self, node: Any) -> Any:
        if self._is_short(node):
            return node
        match node:
            case tirx.SeqStmt():
                return self._sequence(node)
            case tirx.AttrStmt():
                return self.cut(node.body)
            case tirx.IfThenElse():
                start = _after_pause if self._effort.is_open(node) else tirx.stmt_seq
                ways = node.then_case, node.else_case
                cut = (None if way is None else start(self.cut(way)) for way in ways)
                return tirx.IfThenElse(node.condition, *cut)
            case tirx.While():
                return tirx.While(node.condition, _after_pause(self.cut(node.body)))
            case tirx.For():
                return self._loop(node)
        return node

    def _is_short(self, node: Any) -> bool:
        return self._effort(node) <= self._spacing and not self._effort.has_open(node)

    def _sequence(self, node: Any) -> Any:
        statements, since = [], 0.0
        for each in node.seq:
            cycles, statement = self._effort(each), self.cut(each)
            if since + cycles > self._spacing and min(since, cycles) > self._spacing / 8:
                statement, since = _after_pause(statement), 0
            statements.append(statement)
            since += min(cycles, self._spacing)
        return tirx.stmt_seq(*statements)

    def _loop(self, loop: Any) -> Any:
        """Short turns go in runs, so that the C compiler still sees a plain inner loop."""
        turns = int(self._spacing // max(self._effort(loop.body), 1))
        if turns < 2 or loop.step is not None or self._effort.has_open(loop):
            body = _after_pause(self.cut(loop.body))
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, step=loop.step)
        dtype = str(loop.loop_var.ty)
        done, size = tirx.Var("done", dtype), tirx.const(turns, dtype)
        extent = tirx.min(loop.extent - done, size)
        run = tirx.For(loop.loop_var, loop.min + done, extent, loop.kind, loop.body)
        zero = tirx.const(0, dtype)
        return tirx.For(done, zero, loop.extent, loop.kind, _after_pause(run), step=size)
