"""Which of a folder's files are its samples."""

import warnings
from pathlib import Path

from tensorkiln.errors import InputError

KINDS = {".npy": "npy", ".npz": "npz", ".bin": "bin", ".csv": "table", ".tsv": "table"}
KINDS |= {".wav": "sound"} | dict.fromkeys([".png", ".jpg", ".jpeg"], "image")


def kind_of(path: Path) -> str:
    return KINDS.get(path.suffix.lower(), "npy")


def listed(folder: Path, prefer_subfolders: bool, ignored: tuple[Path, ...] = ()) -> list[Path]:
    """The files of its commonest kind, in the order of their names. Labels may lie beside them.

    They are those of its subfolders if it has none itself, or if those are preferred and more.
    """
    files, inner = _entries(folder)
    files = [path for path in files if not any(map(path.samefile, ignored))]
    if inner and (prefer_subfolders or not _kinds(files)):
        nested = [path for each in inner for path in _all_files(each)]
        if len(_kinds(nested)) > len(_kinds(files)):
            files, left = nested, [path for path in files if _kinds([path])]
            return _commonest(folder, files, left)
    return _commonest(folder, files, [])


def _commonest(folder: Path, files: list[Path], left: list[Path]) -> list[Path]:
    if not (kinds := _kinds(files)):
        raise InputError(f"{folder} holds no file that ends in {', '.join(KINDS)}")
    kind = max(sorted(set(kinds)), key=kinds.count)
    taken = [path for path in files if KINDS.get(path.suffix.lower()) == kind]
    if left := sorted({*files, *left} - set(taken)):
        warnings.warn(
            f"{len(left)} file(s) in {folder} are left out, such as {left[0].relative_to(folder)}",
            stacklevel=2,
        )
    return taken


def _kinds(files: list[Path]) -> list[str]:
    return [kind_of(path) for path in files if path.suffix.lower() in KINDS]


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its files and its subfolders, without what is hidden or what a Mac adds to an archive."""
    try:
        paths = sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return [path for path in paths if path.is_file()], [path for path in paths if path.is_dir()]


def _all_files(folder: Path) -> list[Path]:
    files, inner = _entries(folder)
    inner = [each for each in inner if not folder.resolve().is_relative_to(each.resolve())]
    return [*files, *(path for each in inner for path in _all_files(each))]
