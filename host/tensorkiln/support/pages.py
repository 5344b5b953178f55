"""Writes HTML pages, and replaces none but our own."""

from pathlib import Path
from typing import Any

from tensorkiln.support.folders import check_file, write_file

_SIGNATURE = b"<!-- Written by Tensorkiln -->"


def check_destination(path: Path) -> None:
    check_file(path, _is_ours)


def write_page(path: Path, template: str, /, **context: Any) -> None:
    from tensorkiln.support.templating import render  # slow to import

    write_file(path, render(template, **context) + _SIGNATURE + b"\n", _is_ours)


def _is_ours(path: Path) -> bool:
    return _SIGNATURE in path.read_bytes()
