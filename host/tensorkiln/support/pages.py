"""Writes HTML pages, and replaces none but our own, untouched."""

from pathlib import Path
from typing import Any

from tensorkiln.support.seals import BLANK, check_destination, write_sealed

__all__ = ["check_destination", "write_page"]


def write_page(path: Path, template: str, /, **context: Any) -> None:
    from tensorkiln.support.templating import render  # slow to import

    write_sealed(path, render(template, **context) + f"<!-- {BLANK} -->\n".encode())
