"""Files of right answers: class numbers, names, one-hot rows or real targets."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from tensorkiln.datafiles import tables
from tensorkiln.datafiles.inputs import Origin, read_bytes, read_numpy
from tensorkiln.errors import InputError
from tensorkiln.support.text import decoded
from tensorkiln.tensors import Array

# What people call that column, or that array of an archive.
_TITLES = """label labels class classes category target targets truth y y_true y_test y_val
y_train""".split()


class TruthFile:
    def __init__(self, path: Path) -> None:
        self.path, data = path, read_bytes(path)
        self._array: Array | None = None
        if path.suffix.lower() in (".npy", ".npz"):
            self._array = _from_archive(path, read_numpy(path, data))
        else:
            self._rows = _table(path, decoded(data).replace("\N{MINUS SIGN}", "-"))

    def answers(self, samples: int, origins: Sequence[Origin]) -> Array:
        """Numbers or strings. A table that names the samples' files is put into their order."""
        if self._array is not None:
            return self._array
        header, rows = _split_header(self._rows, samples)
        if header[:1] in ([""], ["index"], ["id"]) and len(header) > 1 and _is_numbered(rows):
            header, rows = header[1:], [(line, cells[1:]) for line, cells in rows]
        titled = [place for place, title in enumerate(header) if title in _TITLES]
        if by_file := _by_file(self.path, rows, origins):
            key, rows = by_file
            # MLPerf Tiny's tables have the number of classes between the file and its label.
            others = [p for p in range(len(rows[0][1])) if p != key]
            is_counted = len(others) == 2 and len({cells[others[0]] for _, cells in rows}) == 1
            titled = titled or others[is_counted:]
        elif titled:
            titled = titled[:1]
        if titled:
            rows = [(line, [cells[place] for place in titled]) for line, cells in rows]
        return _values(self.path, rows)


def _from_archive(path: Path, arrays: dict[str, Array] | Array) -> Array:
    if not isinstance(arrays, dict):
        return arrays
    names = [name for name in arrays if name.lower() in _TITLES or len(arrays) == 1]
    if len(names) != 1:
        raise InputError(f"{path} needs one array named `labels`, but has {', '.join(arrays)}")
    return arrays[names[0]]


def _table(path: Path, text: str) -> tables.Rows:
    """Without the titles above it, which have fewer columns."""
    is_plain = path.suffix.lower() != ".csv"
    rows = tables.split_rows(path, text, "\t" if is_plain else tables.delimiter_of(text))
    if is_plain and all(map(tables.NUMBER.fullmatch, text.split())):  # as numpy.savetxt writes
        rows = [(line, " ".join(cells).split()) for line, cells in rows]
    if not rows:
        raise InputError(f"{path} holds no labels")
    last, width = rows[-1][0], len(rows[-1][1])
    while len(rows[0][1]) < width and not any(map(tables.NUMBER.fullmatch, rows[0][1])):
        del rows[0]
    for line, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"{path}: line {line} has {len(cells)} values, but line {last} {width}"
            )
    return rows


def _split_header(rows: tables.Rows, samples: int) -> tuple[list[str], tables.Rows]:
    header: list[str] = []
    while len(rows) > (samples if header else 1):
        first, body = rows[0][1], [cells for _, cells in rows[1:]]
        is_named = any(cell.lower() in _TITLES or not cell for cell in first) and first not in body
        heads_numbers = not any(map(tables.NUMBER.fullmatch, first)) and any(
            all(map(tables.NUMBER.fullmatch, column))
            for column in zip(*body[-samples:], strict=True)
        )
        is_named &= len(first) > 1 or len(rows) != samples  # a class may be called `y` or `target`
        is_pandas = len(first) > 2 and tables.counts_up(first, 0) and len(body) == samples
        if not (is_named or heads_numbers or is_pandas):
            break
        header, rows = [cell.lower() for cell in first], rows[1:]
    return header, rows


def _is_numbered(rows: tables.Rows) -> bool:
    return all(cells[0].isdecimal() for _, cells in rows)


def _by_file(
    path: Path, rows: tables.Rows, origins: Sequence[Origin]
) -> tuple[int, tables.Rows] | None:
    """The column that names files, if there is one, and the row of each sample's file."""
    if len(rows[0][1]) < 2 or not origins:
        return None
    for place in range(len(rows[0][1])):
        names = [PurePosixPath(cells[place].replace("\\", "/")) for _, cells in rows]
        for depth in (1, 2):  # files in different subfolders may share a name
            found = {name.parts[-depth:]: row for name, row in zip(names, rows, strict=True)}
            if len(found) == len(rows):
                break
        else:
            continue
        matches = [
            found.get(each.file.parts[-depth:])
            or found.get(each.file.with_suffix("").parts[-depth:])
            for each in origins
        ]
        if all(matches):
            return place, [row for row in matches if row]
        if any(matches) and not all(str(name).isdecimal() for name in names):
            raise InputError(f"{path} has no row for {origins[matches.index(None)].file}")
    return None


def _values(path: Path, rows: tables.Rows) -> Array:
    cells = np.array([cells for _, cells in rows])
    is_number = np.vectorize(lambda cell: bool(tables.NUMBER.fullmatch(cell)))(cells)
    if not is_number.all() and cells.shape[1] > 1 and is_number.any(axis=0).all():
        row, column = np.argwhere(~is_number)[0]
        raise InputError(
            f"{path}: line {rows[row][0]} has {str(cells[row, column])!r}, which is not a number"
        )
    if not is_number.all():
        return cells
    tables.check_decimal_commas(path, rows)
    numbers = np.char.replace(cells, ",", ".").astype(np.float64)
    return (
        numbers.astype(np.int64)
        if np.char.isdecimal(np.char.lstrip(cells, "+-")).all()
        else numbers
    )
