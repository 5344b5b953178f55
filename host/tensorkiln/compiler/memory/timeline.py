"""When each buffer is live, and which may overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.compiler.kernels.program import (
    Buffer,
    Program,
    Repeat,
    Step,
    Unit,
    buffers_read,
    buffers_written,
    in_arena,
)
from tensorkiln.compiler.memory.overlap import Leads, leads, saving


@dataclass(frozen=True)
class Timeline:
    """Time 0 is before the run, step i is at time i + 1, and outputs outlive the last."""

    lives: dict[Buffer, range]
    leads: Leads
    loads: list[int]  # the least bytes that each time needs, so no arena is below the largest


def timeline(program: Program) -> Timeline:
    lives = dict.fromkeys(program.given, range(1))
    spans: list[tuple[Unit, range]] = []

    def touch(buffer: Buffer, times: range) -> None:
        old = lives.get(buffer, times)
        lives[buffer] = range(min(old.start, times.start), max(old.stop, times.stop))

    def walk(units: Sequence[Unit], time: int, is_streamed: bool) -> int:
        for unit in units:
            if isinstance(unit, Step):
                span = range(time, time + 1)
                for part in in_arena(unit.operands + unit.reserved):
                    touch(part.buffer, span)
            else:
                span = range(time, walk(unit.body, time, unit.is_stream))
                for buffer in (*buffers_read(unit), *buffers_written(unit)):
                    if unit.is_stream or lives[buffer].start < time:  # needed in every turn
                        touch(buffer, span)
            if not is_streamed and not (isinstance(unit, Repeat) and not unit.is_stream):
                spans.append((unit, span))
            time = span.stop
        return time

    end = walk(program.units, 1, is_streamed=False)
    for buffer in program.kept:
        touch(buffer, range(end, end + 1))

    loads, overlaps = [0] * (end + 1), Leads()
    for buffer, life in lives.items():
        for time in life:
            loads[time] += buffer.nbytes
    for unit, span in spans:
        written = buffers_written(unit)
        outputs = [b for b in written if lives[b].start == span.start and lives[b].stop > span.stop]
        sources = [b for b in buffers_read(unit) if lives[b].stop == span.stop and b not in written]
        overlaps |= (found := leads(unit, outputs, sources))
        for time in span:
            loads[time] -= saving(found)
    return Timeline(lives, overlaps, loads)
