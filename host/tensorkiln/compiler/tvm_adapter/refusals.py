"""Tells TVM's rejection of a model from a fault in our code that TVM happens to call."""

import contextlib
import traceback
from collections.abc import Iterator

from tensorkiln.compiler.ir.graph import INVALID
from tensorkiln.errors import UnsupportedError

_PACKAGES = ("tensorkiln", "tvm", "tvm_ffi")


@contextlib.contextmanager
def refused_by_tvm() -> Iterator[None]:
    """TVM raises any built-in type, so only the traceback shows whose exception it is."""
    try:
        yield
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
        if next(each for each in reversed(packages) if each in _PACKAGES) == "tensorkiln":
            raise
        raise UnsupportedError(INVALID) from error
