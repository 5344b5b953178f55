"""Marks in a sliced model's C, by which the meter bounds its steps.

A run passes the marks in loops equally often on all data. What lies between two marks may depend
on the data, and is priced by its longest path: see meter/bounds.py, which reads these tags.
"""

import itertools
import re
from dataclasses import replace

from tensorkiln.compiler.kernels.program import Helper

MARK = Helper(
    "mark",
    """\
/* The steps' bounds were worked out from the paths between these places. One after a pause has a
 * nop, so that no other path comes to its address. */
#ifdef ${NAME}_NO_ASSEMBLY
#define $self(tag, code) (void)0
#define ${self}_in_test(tag) (void)0
#else
#ifndef $self
#define $self(tag, code) __asm__ volatile("/* kiln_mark_" #tag "_%= */ " code :)
#endif
#define ${self}_in_test(tag) __extension__({ $self(tag, ""); })
#endif""",
)
_IN_TEST = "${mark}_in_test(${self}_%d), "
_LOOP_TEST = re.compile(r"\bfor \([^;]*; ?|\bwhile \(")


def marked(helper: Helper) -> Helper:
    """With a mark in each loop, or else with the bound of loops that the data ends."""
    source = helper.source
    if helper.most_turns or helper.has_table:
        # Out of line, its loops and its tables cannot be taken for the caller's.
        start = r"^(\$inline|static) (?=.*\$self\()"
        source = re.sub(start, "static ${NAME}_NOINLINE ", source, flags=re.M)
    if helper.most_turns:
        return replace(helper, source=f"/* $self: at most {helper.most_turns} turns */\n{source}")
    if helper.is_routine or not _LOOP_TEST.search(source):
        return replace(helper, source=source)
    numbers = itertools.count(1)
    source = _LOOP_TEST.sub(lambda test: test[0] + _IN_TEST % next(numbers), source)
    return replace(helper, source=source, needs=(*helper.needs, MARK))
