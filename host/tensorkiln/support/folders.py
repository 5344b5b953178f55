"""Writes generated files into a user's folder without harming what is there."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tensorkiln.errors import InputError, OutputError

Files = Mapping[str, bytes]  # contents by relative path

# Digests of what we wrote. A file that no longer matches has become the user's.
RECORD = ".kiln-files.json"


def read_files(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    try:
        return {name: (folder / name).read_bytes() for name in names}
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def edited_files(folder: Path) -> list[str]:
    """Those that we wrote there, and that have changed since."""
    record = _read_record(folder)
    present = ((name, _read(folder / name)) for name in record)
    return [name for name, data in present if data is not None and _digest(data) != record[name]]


def nested(prefix: str, files: Files) -> dict[str, bytes]:
    return {f"{prefix}/{name}": content for name, content in files.items()}


def write_folder(folder: Path, files: Files) -> None:
    """Write all of `files` or none. Unchanged files keep their timestamps."""
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        record = _read_record(folder)
        changed = {name: data for name, data in files.items() if _read(folder / name) != data}
        _refuse_foreign(folder, changed, record)
        record |= {name: _digest(data) for name, data in files.items()}
        text = json.dumps({"format": 1, "files": record}, indent=1, sort_keys=True) + "\n"
        _stage_and_move(folder, changed | {RECORD: text.encode()})
    except OSError as error:
        if missing:
            shutil.rmtree(folder, ignore_errors=True)
        raise OutputError(f"cannot write to {folder}: {error.strerror}") from None


def check_file(path: Path, is_ours: Callable[[Path], bool]) -> None:
    if not path.absolute().parent.is_dir():
        raise OutputError(f"cannot write {path}: there is no folder {path.parent}")
    # An empty file, as mktemp leaves, holds nothing to lose.
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_ours(path))):
        raise OutputError(f"will not overwrite {path}: it was not written by Tensorkiln")


def write_file(path: Path, data: bytes, is_ours: Callable[[Path], bool]) -> None:
    try:
        check_file(path, is_ours)
        _stage_and_move(path.parent, {path.name: data})
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


def _refuse_foreign(folder: Path, files: Files, record: Mapping[str, str]) -> None:
    foreign = [
        name
        for name in files
        if os.path.lexists(folder / name) and record.get(name) != _digest(_read(folder / name))
    ]
    parents = {parent for name in files for parent in Path(name).parents[:-1]}
    foreign += sorted(str(parent) for parent in parents if (folder / parent).is_file())
    if foreign:
        raise OutputError(
            f"will not overwrite {', '.join(foreign)} in {folder}: not written by Tensorkiln, or "
            "edited since. Move these away, or choose another folder."
        )


def _stage_and_move(folder: Path, files: Files) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kiln-", dir=folder) as staging:
        staged = {name: Path(staging, str(index)) for index, name in enumerate(files)}
        for name, path in staged.items():
            path.write_bytes(files[name])
            if name.endswith(".elf"):
                path.chmod(path.stat().st_mode | 0o111)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, path in staged.items():
            path.replace(folder / name)


def _read_record(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads(_read(folder / RECORD) or '{"files": {}}')["files"])
    except (ValueError, KeyError, TypeError):
        raise OutputError(f"{folder / RECORD} is damaged; delete it") from None


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _digest(data: bytes | None) -> str:
    return "" if data is None else hashlib.sha256(data).hexdigest()
