"""Rows of numbers and lists of labels, as editors and spreadsheets save them."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorkiln.datafiles.parts import read_bytes
from tensorkiln.errors import InputError
from tensorkiln.support.text import decoded
from tensorkiln.tensors import Array

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.I | re.A)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_WORDS = {"true": "1", "false": "0"} | dict.fromkeys(["na", "n/a", "#n/a", "<na>", "null"], "nan")
# What people call the column of labels, or that array of an archive.
LABEL_TITLES = """label labels class classes category target targets truth y y_true y_test y_val
y_train""".split()
ID_TITLES = ("id", "index")
Rows = list[tuple[int, list[str]]]  # with their line numbers


def read_text(path: Path) -> str:
    return decoded(read_bytes(path)).replace("\N{MINUS SIGN}", "-")


def read_labels(path: Path) -> list[str]:
    """One on each line. Only a .csv file's commas and semicolons divide columns."""
    text = decoded(read_bytes(path))
    rows = split_rows(path, text, delimiter_of(text) if path.suffix.lower() == ".csv" else "\t")
    rows = [(line, trimmed(cells)) for line, cells in rows]
    for line, cells in rows:
        if len(cells) > 1:
            raise InputError(f"{path}: line {line} has {len(cells)} columns; keep only the names")
    return [label for _, (label,) in rows]


def is_value(cell: str) -> bool:
    """Whether it is a number, or a word that stands for one."""
    return bool(NUMBER.fullmatch(cell)) or cell.lower() in _WORDS


def numbers(path: Path, rows: Rows) -> Array:
    """[row, column], as float64. An empty cell is NaN."""
    check_decimal_commas(path, rows)
    known: dict[str, float] = {"": math.nan}
    for line, cells in rows:
        for cell in cells:
            if cell in known:
                continue
            if not is_value(cell):
                raise InputError(f"{path}: line {line} has {cell!r}, which is not a number")
            known[cell] = float(_WORDS.get(cell.lower(), cell.replace(",", ".")))
    return np.array([[known[cell] for cell in cells] for _, cells in rows], np.float64)


def rectangular(path: Path, rows: Rows) -> Rows:
    """Without the columns at the end that are wholly empty."""
    first, widest = max(rows, key=lambda row: len(trimmed(row[1])))
    width = len(trimmed(widest))
    for line, cells in rows:
        if len(cells) < width:
            raise InputError(
                f"{path}: line {line} has {len(cells)} values, but line {first} {width}"
            )
    return [(line, cells[:width]) for line, cells in rows]


def trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def plain(title: str) -> str:
    """A column's name without case or punctuation, which exporters and people change."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFC", title).casefold()).strip("_")


def place_of(path: Path, header: Sequence[str], name: str, hint: str = "") -> int:
    for spelled in (str, plain):
        places = [place for place, title in enumerate(header) if spelled(title) == spelled(name)]
        if len(places) == 1:
            return places[0]
        if places:
            raise InputError(f"{path} has {len(places)} columns named {name!r}")
    has = f"only {', '.join(header)}" if header else "as it has no header"
    raise InputError(f"{path} has no column {name!r}, {has}{hint}")


def label_places(header: Sequence[str]) -> list[int]:
    """The columns whose names say that they hold labels. Beside `z`, `y` is an axis."""
    titles = list(map(plain, header))
    places = [place for place, title in enumerate(titles) if title in LABEL_TITLES]
    surest = [place for place in places if titles[place] != "y"]
    return surest if surest or "z" in titles else places


def is_index(title: str) -> bool:
    """Whether pandas or R would give that name to a column of row numbers."""
    return plain(title) in ("", "unnamed_0")


def counts_up(cells: list[str], start: int) -> bool:
    return cells == [str(start + index) for index in range(len(cells))]


def delimiter_of(text: str) -> str:
    """A comma may be a decimal sign, so the others come first."""
    last = text.strip().rpartition("\n")[2]
    return next((mark for mark in ";\t" if mark in last), ",")


def split_rows(path: Path, text: str, delimiter: str) -> Rows:
    """Without empty rows, or Excel's hint at the delimiter."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (reader.line_num == 1 and cells[0].startswith("sep=")):
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"{path}: line {reader.line_num} cannot be read: {error}") from None
    return rows


def check_decimal_commas(path: Path, rows: Rows) -> None:
    commas = [(line, cell) for line, cells in rows for cell in cells if "," in cell]
    has_points = any("." in cell for _, cells in rows for cell in cells)
    if commas and (has_points or all(_MAY_BE_THOUSANDS.fullmatch(cell) for _, cell in commas)):
        line, cell = commas[0]
        raise InputError(
            f"{path}: line {line} has {cell!r}, whose comma could mark decimals or thousands; "
            "save the numbers with decimal points and no grouping"
        )
