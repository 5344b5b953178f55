"""Says what takes so long: on a terminal, and never in a pipe."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


@contextlib.contextmanager
def working(title: str) -> Iterator[None]:
    """Shows the title and the time so far, and leaves nothing behind."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from tqdm import tqdm

    is_done = threading.Event()
    # Its own descriptor, because the compiler silences standard error for TVM's sake.
    with (
        os.fdopen(os.dup(sys.stderr.fileno()), "w") as terminal,
        tqdm(desc=title, bar_format="{desc} ({elapsed})", leave=False, file=terminal) as line,
    ):

        def tick() -> None:
            while not is_done.wait(1):
                line.refresh()

        (ticker := threading.Thread(target=tick)).start()
        try:
            yield
        finally:
            is_done.set()
            ticker.join()


def counting(items: Iterable[_T], title: str, unit: str) -> Iterable[_T]:
    """The items, with a bar that shows how many are done."""
    from tqdm import tqdm

    return tqdm(items, title, unit=unit, leave=False, disable=None)
