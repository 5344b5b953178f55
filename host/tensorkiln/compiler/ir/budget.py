"""Limits constant folding, so that a small file cannot take unbounded time or memory."""

from contextvars import ContextVar
from dataclasses import dataclass

from tensorkiln.errors import UnsupportedError
from tensorkiln.model_file import MAX_ELEMENTS

MAX_WORK = 2**30
_COPIES = 8  # of the file's own constants, which may be cast, transposed and scaled for free


@dataclass
class _Left:
    elements: int = MAX_ELEMENTS
    work: int = MAX_WORK


_LEFT = ContextVar[_Left]("budget")


def start() -> None:
    _LEFT.set(_Left())


def allow_for(elements: int) -> None:
    """Raises the limit for a constant of that size in the file."""
    _LEFT.get().elements += _COPIES * elements


def spend(elements: int, work: int = 0) -> None:
    """Call it before the work is done."""
    left = _LEFT.get()
    left.elements, left.work = left.elements - elements, left.work - max(work, elements)
    if min(left.elements, left.work) < 0:
        raise UnsupportedError(
            f"folding constants takes over {MAX_ELEMENTS:,} elements or {MAX_WORK:,} operations"
        )
