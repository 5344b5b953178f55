"""Puts places into a kernel at which a step may end, so many estimated cycles apart."""

import itertools
from typing import Any

from tvm import tirx

from tensorkiln.compiler.kernels.program import Helper
from tensorkiln.compiler.kernels.slicing.effort import Effort

_PAUSE, _MARK = "kiln.pause", "kiln.mark"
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
FRAME = Helper(
    "frame",
    """\
/* Unless GCC is told of the alignment, it calls the library's memcpy on some cores. */
#define $self(own, word) ${NAME}_WORD_ALIGNED(&(own)->frame[word])""",
)
PAUSED = Helper(
    "paused",
    """\
$inline int $self(int status) {
    return status ? status : ${NAME}_MORE;
}""",
)


def is_pause(statement: Any) -> bool:
    return _callee(statement) == _PAUSE


def is_mark(statement: Any) -> bool:
    return _callee(statement) == _MARK


def tag_of(statement: Any) -> str:
    """Of a pause or a mark. See `marks`."""
    return str(statement.value.args[1].value)


def with_pauses(body: Any, effort: Effort, spacing: float) -> Any:
    """Also with a mark in each loop that has no pause.

    Where the data decides the way, each way starts with a pause, and one follows where they meet.
    Every loop in there pauses in each turn, so that no stretch in there has a loop.
    """
    first = _signal(_MARK, "lookups" if effort.looks_up else "begin")
    return tirx.stmt_seq(first, _Cutter(effort, spacing).cut(body))


def _callee(statement: Any) -> str | None:
    arguments = getattr(statement.value, "args", None)
    return getattr(arguments[0], "value", None) if arguments else None


def _signal(kind: str, tag: str) -> Any:
    return tirx.Evaluate(tirx.call_extern("void", kind, tag))


def _with_body(loop: Any, *body: Any) -> Any:
    if isinstance(loop, tirx.While):
        return tirx.While(loop.condition, tirx.stmt_seq(*body))
    start, extent = loop.min, loop.extent
    return tirx.For(loop.loop_var, start, extent, loop.kind, tirx.stmt_seq(*body), step=loop.step)


class _Cutter:
    def __init__(self, effort: Effort, spacing: float) -> None:
        self._effort, self._spacing = effort, spacing
        self._is_within_open = False
        self._loops = itertools.count(1)

    def cut(self, node: Any) -> Any:
        match node:
            case tirx.SeqStmt():
                return self._sequence(node)
            case tirx.AttrStmt():
                return self.cut(node.body)
            case tirx.IfThenElse() | tirx.For() | tirx.While() if self._effort.is_open(node):
                return self._open(node)
            case tirx.IfThenElse():
                return self._branch(node)
            case tirx.For():
                return self._loop(node)
        return node

    def _pause(self) -> Any:
        return _signal(_PAUSE, "open" if self._is_within_open else "pause")

    def _is_short(self, node: Any) -> bool:
        return self._effort(node) <= self._spacing and not self._effort.has_open(node)

    def _open(self, node: Any) -> Any:
        was_within, self._is_within_open = self._is_within_open, True
        is_branch = isinstance(node, tirx.IfThenElse)
        node = self._branch(node, self._pause()) if is_branch else self._loop(node)
        self._is_within_open = was_within
        return node if was_within else tirx.stmt_seq(node, _signal(_PAUSE, "joined"))

    def _branch(self, node: Any, *first: Any) -> Any:
        ways = node.then_case, node.else_case
        cut = (None if way is None else tirx.stmt_seq(*first, self.cut(way)) for way in ways)
        return tirx.IfThenElse(node.condition, *cut)

    def _sequence(self, node: Any) -> Any:
        statements, since = [], 0.0
        for each in node.seq:
            cycles = self._effort(each)
            if since + cycles > self._spacing and min(since, cycles) > self._spacing / 8:
                statements.append(self._pause())
                since = 0
            statements.append(self.cut(each))
            since += min(cycles, self._spacing)
        return tirx.stmt_seq(*statements)

    def _loop(self, loop: Any) -> Any:
        """Short turns go in runs, so that the C compiler still sees a plain inner loop."""
        if self._is_within_open:
            return _with_body(loop, self._pause(), self.cut(loop.body))
        mark = _signal(_MARK, f"loop{next(self._loops)}")
        if self._is_short(loop):
            return _with_body(loop, mark, self.cut(loop.body))
        turns = int(self._spacing // max(self._effort(loop.body), 1))
        if turns < 2 or loop.step is not None or self._effort.has_open(loop):
            return _with_body(loop, self._pause(), self.cut(loop.body))
        dtype = str(loop.loop_var.ty)
        done, size = tirx.Var("done", dtype), tirx.const(turns, dtype)
        extent, body = tirx.min(loop.extent - done, size), tirx.stmt_seq(mark, self.cut(loop.body))
        run = tirx.For(loop.loop_var, loop.min + done, extent, loop.kind, body)
        zero, body = tirx.const(0, dtype), tirx.stmt_seq(self._pause(), run)
        return tirx.For(done, zero, loop.extent, loop.kind, body, step=size)
