"""Orders a block for a core: next comes the instruction that the pipeline can start soonest."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorkiln.compiler.kernels.routines.allocation import Allocation
from tensorkiln.compiler.kernels.routines.code import Block, Instruction
from tensorkiln.machine import instructions
from tensorkiln.machine.pipeline import Facts, Pipeline

_WINDOW = 24  # how far beyond the oldest instruction it looks

Timed = tuple[instructions.Instruction, Facts]  # an instruction as the pipeline sees it


def scheduled(
    block: Block,
    allocation: Allocation,
    pipeline: Pipeline,
    timed: Callable[[Instruction], Timed],
    state: Callable[[], int],
    favours_busiest: bool,
) -> Iterator[Instruction]:
    """The caller places each instruction before it asks for the next. `state` is the pipeline's.

    Ties go to the older instruction, or first to the opcode that the block has most of.
    """
    waiting, followers = _dependencies(block)
    counts, pending = Counter(each.opcode.assembly[:4] for each in block), list(range(len(block)))
    ready: dict[int, tuple[Timed, Any]] = {}

    def admit(index: int) -> None:
        timing, share = timed(block[index]), counts[block[index].opcode.assembly[:4]]
        ready[index] = timing, (pipeline.can_be_second(timing[0]), -share * favours_busiest)

    while pending:
        for index in pending[:_WINDOW]:
            if not waiting[index] and index not in ready:
                admit(index)
        now = state()
        ranked = sorted(
            (pipeline.step(now, *timing)[0], rank, i) for i, (timing, rank) in ready.items()
        )
        for *_, chosen in ranked:
            older = pending[: pending.index(chosen)]
            if not older or allocation.has_room([block[i] for i in (chosen, *older)]):
                break
        yield block[chosen]
        del ready[chosen]
        pending.remove(chosen)
        for index in followers[chosen]:
            waiting[index] -= 1


def _dependencies(block: Block) -> tuple[list[int], Sequence[list[int]]]:
    """For each instruction: how many must come before it, and which must come after."""
    writers: dict[object, int] = {}
    readers: dict[object, list[int]] = {}
    followers: list[list[int]] = [[] for _ in block]
    waiting, barrier = [], list[int]()
    for index, instruction in enumerate(block):
        reads: list[object] = [*instruction.reads]
        writes: list[object] = [*instruction.writes]
        if address := instruction.address:
            (writes if instruction.is_store else reads).append(("memory", address.base.argument))
        before = {writers[each] for each in reads + writes if each in writers}
        before.update(range(index) if instruction.opcode.is_last else barrier)
        for each in reads:
            readers.setdefault(each, []).append(index)
        for each in writes:
            before.update(readers.pop(each, ()))
            writers[each] = index
        before.discard(index)
        barrier = [index] if instruction.opcode.is_last else barrier
        waiting.append(len(before))
        for earlier in before:
            followers[earlier].append(index)
    return waiting, followers
