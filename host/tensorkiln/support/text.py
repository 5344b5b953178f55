"""Text files, in whichever encoding an editor saved them, and tables for a terminal."""

from collections.abc import Sequence


def decoded(data: bytes) -> str:
    from bs4.dammit import UnicodeDammit  # slow to import

    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is set to the left, and the others, of figures, to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
