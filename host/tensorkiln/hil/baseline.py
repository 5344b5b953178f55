"""The file of figures that a team commits. docs/hardware-in-the-loop.md describes it."""

import json
from collections.abc import Mapping
from pathlib import Path

import pydantic
from filelock import FileLock

from tensorkiln.bundle import read_versioned
from tensorkiln.errors import InputError
from tensorkiln.support.cache import cache_root, digest
from tensorkiln.support.folders import write_file

FORMAT = 1
Entries = dict[str, dict[str, dict[str, int | float]]]  # figures by board, model and name


def read_baseline(path: Path) -> Entries:
    if not path.exists():
        return {}
    try:
        boards = read_versioned(path, FORMAT).get("boards")
        return pydantic.TypeAdapter(Entries).validate_python(boards, strict=True)
    except pydantic.ValidationError as error:
        place = ".".join(["boards", *map(str, error.errors()[0]["loc"][:3])])
        raise InputError(f"{path} is not a valid baseline, at {place}") from None


def update_baseline(path: Path, board: str, model: str, figures: Mapping[str, float]) -> None:
    """Other entries stay, as other workers and other rigs write to the same file."""
    with FileLock(cache_root() / f"baseline-{digest(path.resolve())}.lock"):
        entries = read_baseline(path)
        entries.setdefault(board, {}).setdefault(model, {}).update(figures)
        text = json.dumps({"format": FORMAT, "boards": entries}, indent=2, sort_keys=True)
        write_file(path, f"{text}\n".encode(), is_ours=lambda _: True)  # it has just been read
