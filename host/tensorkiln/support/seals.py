"""Single files that carry their own checksum, so that only untouched ones are overwritten.

A writer puts BLANK where its format allows free text and has no checksum of its own.
"""

import hashlib
import re
from pathlib import Path

from tensorkiln.support.folders import check_file, write_file

_LABEL = "Written by Tensorkiln, seal 1:"
_DIGITS = 32
BLANK = _LABEL + "0" * _DIGITS
_SEAL = re.compile(f"{_LABEL}[0-9a-f]{{{_DIGITS}}}".encode())


def check_destination(path: Path) -> None:
    """Call this before long work, so that no result is lost to a bad path."""
    check_file(path, _is_untouched)


def write_sealed(path: Path, data: bytes) -> None:
    write_file(path, sealed(data), _is_untouched)


def sealed(data: bytes) -> bytes:
    """Replaces BLANK with the checksum, which is as long, so offsets in the file stay valid."""
    before, blank, after = data.rpartition(BLANK.encode())
    assert blank, "the writer left no place for the seal"
    return before + _seal(before, after) + after


def _seal(before: bytes, after: bytes) -> bytes:
    """Git on Windows changes line endings, which is no edit."""
    parts = (part.replace(b"\r\n", b"\n") for part in (before, after))
    return (_LABEL + hashlib.sha256(b"\0".join(parts)).hexdigest()[:_DIGITS]).encode()


def _is_untouched(path: Path) -> bool:
    data = path.read_bytes()
    seals = _SEAL.finditer(data)  # a file may also quote the seal of another
    return any(seal[0] == _seal(data[: seal.start()], data[seal.end() :]) for seal in seals)
