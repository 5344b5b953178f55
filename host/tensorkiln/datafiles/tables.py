"""Rows of numbers and lists of labels, as editors and spreadsheets save them."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.support.text import decoded
from tensorkiln.tensors import Array

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.I | re.A)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
Rows = list[tuple[int, list[str]]]  # with their line numbers


def read_numbers(path: Path, data: bytes) -> Array:
    """[row, column], as integers if all are whole. Titles and headers above them are skipped."""
    text = decoded(data).replace("\N{MINUS SIGN}", "-")
    rows = _without_headers(path, split_rows(path, text, delimiter_of(text)))
    if not rows:
        raise InputError(f"{path} holds no rows of numbers with commas, semicolons or tabs between")
    first, width = rows[0][0], len(rows[0][1])
    for line, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"{path}: line {line} has {len(cells)} values, but line {first} {width}"
            )
        for cell in cells:
            if not NUMBER.fullmatch(cell):
                raise InputError(f"{path}: line {line} has {cell!r}, which is not a number")
    check_decimal_commas(path, rows)
    values = np.array([[cell.replace(",", ".") for cell in cells] for _, cells in rows], float)
    is_whole = np.all(np.abs(values) < 2**53) and np.array_equal(values, np.trunc(values))
    return values.astype(np.int64) if is_whole else values


def read_labels(path: Path) -> list[str]:
    """One on each line. Only a .csv file's commas and semicolons divide columns."""
    try:
        text = decoded(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    rows = split_rows(path, text, delimiter_of(text) if path.suffix.lower() == ".csv" else "\t")
    for line, cells in rows:
        if len(cells) > 1:
            raise InputError(f"{path}: line {line} has {len(cells)} columns; keep only the names")
    return [label for _, (label,) in rows]


def _without_headers(path: Path, rows: Rows) -> Rows:
    """Also without the column of row numbers that pandas and R write under an empty name."""
    start = 0
    while start < len(rows) and not any(map(NUMBER.fullmatch, rows[start][1])):
        start += 1
    if start < len(rows) - 1 and rows[start][1][0] == "" and counts_up(rows[start][1][1:], 0):
        start += 1
    header, body = rows[start - 1][1] if start else [], rows[start:]
    if body and len(header) == len(body[0][1]):
        numbers = [cells[0] for _, cells in body]
        if header[0] == "" and (counts_up(numbers, 0) or counts_up(numbers, 1)):
            return [(line, cells[1:]) for line, cells in body]
    elif len(body) > 1:
        line, cells = body[0]
        if counts_up(cells, 0) or (len(cells) > 3 and counts_up(cells, 1)):
            raise InputError(
                f"{path}: line {line} looks like column numbers, which pandas writes as a header "
                "unless told `header=False`. Remove it; or if it is a sample, put a line with a "
                "name for each column above it."
            )
    return body


def counts_up(cells: list[str], start: int) -> bool:
    return cells == [str(start + index) for index in range(len(cells))]


def delimiter_of(text: str) -> str:
    """A comma may be a decimal sign, so the others come first."""
    last = text.strip().rpartition("\n")[2]
    return next((mark for mark in ";\t" if mark in last), ",")


def split_rows(path: Path, text: str, delimiter: str) -> Rows:
    """Without empty rows, the empty cells at a row's end, or Excel's hint at the delimiter."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (reader.line_num == 1 and cells[0].startswith("sep=")):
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
