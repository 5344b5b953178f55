"""What a routine in assembly costs, from its text and the turns of its loops."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensorkiln.hardware import Hardware
from tensorkiln.machine.cost import Cost
from tensorkiln.machine.encodings import thumb_size
from tensorkiln.machine.instructions import Instruction, Kind, Use, parse
from tensorkiln.machine.pipeline import Facts, Pipeline


@dataclass(frozen=True)
class Loop:
    turns: float
    body: Sequence["str | Loop"]  # its last instruction branches back


def listing_cost(
    listing: Sequence[str | Loop], pipeline: Pipeline, hardware: Hardware, flash: Collection[str]
) -> Cost:
    """`flash` are the registers that point to constants there."""
    return _Walk(pipeline, hardware, frozenset(flash)).cost(listing)


class _Walk:
    def __init__(self, pipeline: Pipeline, hardware: Hardware, flash: frozenset[str]) -> None:
        self._pipeline, self._hardware = pipeline, hardware
        self._flash = flash if hardware.flash_wait_states else frozenset()
        self._state = self._address = 0

    def cost(self, listing: Sequence[str | Loop], last: str = "taken") -> Cost:
        """`last` says how the last instruction ends: "taken", or "exit" from a loop."""
        loops, work, nbytes, reads = Cost(), 0, 0, 0
        step, has_flash = self._pipeline.step, bool(self._hardware.flash_wait_states)
        for index, line in enumerate(listing, 1):
            if isinstance(line, Loop):
                loops += self._loop(line)
                continue
            ending = last if index == len(listing) else ""
            this, facts, read = _line(line, self._flash, has_flash, self._address % 4, ending)
            cycles, self._state = step(self._state, this, facts)
            work, nbytes, reads = work + cycles, nbytes + this.size, reads + read
            self._address += this.size
        return loops + Cost(work, 0, nbytes, work, reads)

    def _loop(self, loop: Loop) -> Cost:
        """The turns before the last are priced as the first is."""
        start = self._address
        if loop.turns <= 1:
            return self.cost(loop.body, "exit").shortened(loop.turns)
        turn = self.cost(loop.body)
        branch, state = loop.body[-1], self._state
        assert isinstance(branch, str)
        ends = [_line(branch, self._flash, False, start % 4, how)[:2] for how in ("exit", "taken")]
        leaving, staying = (self._pipeline.step(state, *each)[0] for each in ends)
        return turn.repeated(loop.turns, self._hardware) + Cost(leaving - staying)


@functools.lru_cache(2**17)
def _line(
    text: str, flash: frozenset[str], has_flash: bool, alignment: int, ending: str
) -> tuple[Instruction, Facts, int]:
    """With the bytes that it reads from flash. Each pointer is taken to be aligned."""
    this = parse(text, thumb_size(text))
    found = re.search(r"#(-?\d+)\]", text) if this.words else None
    offset, is_scalar = int(found[1]) if found else 0, this.kind in (Kind.LOAD, Kind.STORE)
    reads_flash = bool(flash.intersection(this.used_as(Use.ADDRESS)[:1]))
    facts = Facts(
        is_taken=ending == "taken",
        is_mispredicted=ending == "exit",
        straddles=this.size == 4 and alignment == 2,
        runs_from_flash=has_flash,
        reads_flash=reads_flash,
        misalignment=offset % 4 if is_scalar and this.name in ("ldr", "str") else 0,
        bank=offset // 4 % 2,
    )
    return this, facts, _bytes_moved(this, text) if reads_flash else 0


def _bytes_moved(this: Instruction, text: str) -> int:
    size = {"b": 1, "h": 2}.get(this.name[-1], 4)
    lane = re.match(r"\w+\.\D?(\d+)", text) if this.kind is Kind.VECTOR_LOAD else None
    return size * (128 // int(lane[1]) if lane else this.words)
