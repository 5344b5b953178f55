"""Gives loops their counters and branches, and starts a short loop's loads a turn early."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tensorkiln.compiler.kernels.routines.code import Block, Code, Count, Loop
from tensorkiln.compiler.kernels.routines.instruction_sets import InstructionSet, Writer

_SHORT_BODY = 40  # instructions, which are worth having twice


def closed(code: Code, instruction_set: InstructionSet, depth: int = 1) -> Code:
    """A copy. Each loop's label is its depth."""
    result: Code = []
    for part in code:
        if not isinstance(part, Loop):
            result.append(list(part))
            continue
        body, label = closed(part.body, instruction_set, depth + 1), f"{depth}b"
        assert isinstance(result[-1], list)
        assert isinstance(body[-1], list)
        before, within = Writer(instruction_set, result[-1]), Writer(instruction_set, body[-1])
        if part.pointer and isinstance(part.turns, int):
            end = before.plus(part.pointer, part.turns * part.stride)
            within("unless equal", part.pointer, end, label)
        else:
            is_given = isinstance(part.turns, Count)
            counter = (
                part.turns.register
                if isinstance(part.turns, Count)
                else before.constant(part.turns)
            )
            if part.is_in_hardware:
                kind = "vector loop" if is_given else "loop"
                within(f"end {kind}", before(f"start {kind}", counter), label)
            else:
                within("unless zero", within("count down", counter), label)
        result.append(replace(part, body=body))
    return result


def pipelined(code: Code) -> Code | None:
    """With each short loop rotated, so that a turn ends with the loads that begin the next, and the
    scheduler can put them among its arithmetic. None if there is no such loop."""
    parts = [each for part in code for each in _rotated(part)]
    return parts if any(a is not b for a, b in zip(parts, code, strict=False)) else None


def _rotated(part: Block | Loop) -> Iterator[Block | Loop]:
    if not isinstance(part, Loop):
        yield part
    elif len(part.body) > 1:
        body = pipelined(part.body)
        yield replace(part, body=body) if body else part
    else:
        (block,), turns = part.body, part.turns
        assert isinstance(block, list)
        loads = list(itertools.takewhile(lambda each: each.address and not each.is_store, block))[
            :2
        ]
        if isinstance(turns, int) and turns > 2 and loads and len(block) <= _SHORT_BODY:
            rest = block[len(loads) :]
            yield from (loads, replace(part, turns=turns - 1, body=[rest + loads]), rest)
        else:
            yield part
