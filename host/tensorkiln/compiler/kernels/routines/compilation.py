"""Takes a routine from virtual registers to its cost and its text."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.compiler.kernels.program import Argument, Helper, LazyHelper
from tensorkiln.compiler.kernels.routines.allocation import OutOfRegistersError, spill
from tensorkiln.compiler.kernels.routines.assembly import (
    AS_WRITTEN,
    BUSIEST_FIRST,
    OLDEST_FIRST,
    Assembler,
    aligned,
    texts,
)
from tensorkiln.compiler.kernels.routines.c_form import c_body
from tensorkiln.compiler.kernels.routines.code import Address, Code, Register
from tensorkiln.compiler.kernels.routines.instruction_sets import STACK, InstructionSet
from tensorkiln.compiler.kernels.routines.loops import closed, pipelined
from tensorkiln.machine import Cost, Machine
from tensorkiln.machine.listings import Line, Listing

_USUAL_COUNT = 16  # of an argument that counts turns
_CYCLES_PER_CODE_BYTE = 2e-5  # as a share: 500 bytes of flash have to gain 1%


@dataclass(frozen=True)
class Draft:
    instruction_set: InstructionSet
    parameters: Sequence[str]
    incoming: Sequence[Register]  # in which its arguments arrive
    code: Code
    array_bytes: int


class Compilation:
    """Many routines are only estimated, so each step waits until it is needed."""

    def __init__(self, draft: Draft, machine: Machine) -> None:
        self._draft, self._machine = draft, machine
        is_constant = [text.endswith("weights") for text in draft.parameters]
        self._usual = [Argument(_USUAL_COUNT, each) for each in is_constant]

    def helper(self, name: str, purpose: str) -> Helper:
        return LazyHelper(name, lambda: self._definition(purpose), self.cost)

    def cost(self, machine: Machine, arguments: Sequence[Argument]) -> Cost:
        return machine.prices["call"] + machine.cost(self._first_try, arguments)

    @cached_property
    def _first_try(self) -> Listing:
        """In the one order that is likeliest to be the best."""
        if self._machine.pipeline.gains_from_order:
            with contextlib.suppress(OutOfRegistersError):
                return self._assembled(self._draft.code, BUSIEST_FIRST)
        return self._assembled(self._draft.code, AS_WRITTEN)

    def _best(self) -> Listing:
        def price(listing: Listing) -> float:
            cost = self._machine.cost(listing, self._usual)
            return cost.cycles * (1 + cost.code_bytes * _CYCLES_PER_CODE_BYTE)

        best = min(self._tries(), key=price)
        if not self._machine.pipeline.minds_straddling:
            return best
        return min(best, aligned(best, everywhere=False), aligned(best, everywhere=True), key=price)

    def _tries(self) -> Iterator[Listing]:
        yield self._first_try
        pipeline, code = self._machine.pipeline, self._draft.code
        forms = [code, pipelined(code) if pipeline.gains_from_order else None]
        orders = (AS_WRITTEN, OLDEST_FIRST, BUSIEST_FIRST) if pipeline.gains_from_order else ()
        for form, order in itertools.product(forms, orders):
            if form and (form is not code or order != BUSIEST_FIRST):
                with contextlib.suppress(OutOfRegistersError):
                    yield self._assembled(form, order)

    def _assembled(self, code: Code, order: int) -> Listing:
        draft, instruction_set = self._draft, self._draft.instruction_set
        code, nbytes = closed(code, instruction_set), draft.array_bytes
        flash = frozenset(i for i, each in enumerate(self._usual) if each.points_to_flash)
        while True:
            assembler = Assembler(instruction_set, draft.incoming, self._machine, order, flash)
            try:
                listing = assembler.listing(code)
            except OutOfRegistersError as failure:
                if not spill(code, failure, Address(STACK, nbytes), instruction_set):
                    raise
                nbytes += 4
            else:
                frame = instruction_set.frame(
                    assembler.allocation.used, nbytes, len(draft.incoming)
                )
                return [*map(Line, frame.entry), *listing, *map(Line, frame.exit)]

    def _definition(self, purpose: str) -> tuple[str, tuple[Helper, ...]]:
        """As a naked function, so that its speed depends on no flag of the C compiler's."""
        draft, condition = self._draft, self._draft.instruction_set.condition
        assembly = [
            f'${{NAME}}_UNWIND("{text}\\n")' if text.startswith(".cfi") else f'"{text}\\n"'
            for text in texts(self._best())
        ]
        body = c_body(draft.code, draft.incoming, draft.parameters, draft.array_bytes)
        lines = [
            f"/* {purpose} */",
            f"#if !({condition})\n#define ${{NAME}}_FALLS_BACK_TO_C\n#endif",
            f"#if !defined(${{NAME}}_NO_ASSEMBLY) && {condition}",
            f"$assembly void $self({_listed([f'{each} $unused' for each in draft.parameters])}) {{",
            "    __asm__(",
            *(f"        {line}" for line in assembly),
            "    );\n}\n#else",
            f"static void $self({_listed(draft.parameters)}) {{",
            *(f"    {line}" for line in body),
            "}\n#endif",
        ]
        called = set(re.findall(r"\$(\w+)", "".join(body)))
        return "\n".join(lines), tuple(h for h in draft.instruction_set.helpers if h.name in called)


def _listed(parameters: Sequence[str]) -> str:
    return ",".join(f"\n    {each}" for each in parameters)
