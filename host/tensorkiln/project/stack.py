"""A bound on the stack, from the compiler's -fstack-usage and the call graph of the linked image.

Assembly and libraries have no such figures, so a frame is also bounded by all that its function
pushes. Calls through pointers are those of the RPC server, whose chain is known.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tensorkiln.errors import BuildError
from tensorkiln.meter.prices import Instruction, disassembled
from tensorkiln.support.tools import run_tool

_EXCEPTION_FRAME = 108  # with the FPU's registers, and a word for alignment
_SAVED_BY_MILLICODE = 64
_SERVER_CHAIN = ("kiln_reset|kiln_start|main", "kiln_boxed_.*", "kiln_model_(run|init)|.*_param")


@dataclass
class _Function:
    frame: int = 0
    callees: set[str] = field(default_factory=set)


class CallGraph:
    def __init__(self, elf: Path, objdump: str, usage_files: Iterable[Path]) -> None:
        listing = run_tool([objdump, "-d", "--no-show-raw-insn", elf], BuildError)
        _, *pieces = re.split(r"^\w+ <(.+)>:$", listing, flags=re.M)
        names, self._functions = pieces[0::2], dict[str, _Function]()
        for name, text, following in zip(names, pieces[1::2], [*names[1:], ""], strict=True):
            code = [each for each in disassembled(text) if not each.is_a(r"\.|nop|unimp")]
            function = self._functions.setdefault(name, _Function())
            function.frame = max(function.frame, sum(map(_pushed, code)))
            function.callees |= set(filter(None, map(_target, code))) - {name}
            if code and not _leaves(code[-1]):
                function.callees.add(following)
        for path in usage_files:
            for name, size in re.findall(r":([\w.]+)\t(\d+)\t", path.read_text(errors="replace")):
                if function := self._functions.get(name, _Function()):
                    function.frame = max(function.frame, int(size))
        self._depths: dict[str, int] = {}

    def depth(self, name: str) -> int:
        if name not in self._depths:
            self._depths[name] = 0  # library routines jump back and forth
            function = self._functions.get(name, _Function())
            below = max(map(self.depth, sorted(function.callees)), default=0)
            self._depths[name] = function.frame + below
        return self._depths[name]

    def deepest(self, pattern: str) -> int:
        return max((self.depth(f) for f in self._functions if re.fullmatch(pattern, f)), default=0)

    def of_server(self) -> int:
        """A call in progress, the clock's interrupt on top of it, and a fault in that."""
        called = set().union(*(function.callees for function in self._functions.values()))
        chain = "|".join(_SERVER_CHAIN)
        handlers = [f for f in self._functions if f not in called and not re.fullmatch(chain, f)]
        nested = sorted(map(self.depth, handlers))[-2:]
        return sum(map(self.deepest, _SERVER_CHAIN)) + sum(nested) + 2 * _EXCEPTION_FRAME


def _pushed(this: Instruction) -> int:
    if this.is_a("v?push") or (this.is_a("v?stmdb") and this.operands.startswith("sp!")):
        return 4 * this.listed_words
    if this.is_a("jal") and "__riscv_save" in this.operands:
        return _SAVED_BY_MILLICODE
    lowering = (
        r"sp, (?:sp, )?#(\d+)$" if this.is_a("sub") else r"(?:sp,sp,|.*\[sp, #)-(\d+)(?:\]!)?"
    )
    found = re.match(lowering, this.operands)
    return int(found[1]) if found else 0


def _target(this: Instruction) -> str | None:
    found = re.search(r"<([^+>]+)", this.operands)
    return found[1] if found and this.is_a(r"b|cb|j|call|tail") else None


def _leaves(this: Instruction) -> bool:
    """Whether control cannot run on into the next function. A call at the end never returns."""
    is_return = this.is_a(r"(pop|ldmia|ldr)(\.w)?$") and "pc" in this.operands
    return is_return or this.is_a(r"(b|bx|bl|blx|j|jr|jal|jalr|m?ret|udf)(\.[nw])?$")
