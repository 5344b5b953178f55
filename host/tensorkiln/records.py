"""A tuning file: what was measured for each distinct layer, and which schedule won."""

import json
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from tensorkiln.bundle import read_versioned
from tensorkiln.errors import InputError, KilnError
from tensorkiln.support.folders import check_file, write_file

FORMAT = 1


class TaskRecord(pydantic.BaseModel):
    start: str  # the schedule that the search began with
    best: str
    checksum: list[float] = []  # of the output under `start`
    trials: dict[str, int | str] = {}  # by schedule: its cycles, or why it was thrown out


class Records(pydantic.BaseModel):
    format: Literal[1] = 1
    cpu: str
    board: str
    model: str
    model_id: str
    unit: str = ""
    hardware: dict[str, Any] = {}
    tasks: dict[str, TaskRecord] = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_versioned(path, FORMAT))
        except pydantic.ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(
                f"{path} is not a tuning file: `{place}` is wrong or missing"
            ) from None

    @classmethod
    def check_destination(cls, path: Path) -> None:
        check_file(path, cls._is_at)

    def save(self, path: Path) -> None:
        write_file(path, json.dumps(self.model_dump(), indent=1).encode() + b"\n", self._is_at)

    @property
    def schedules(self) -> dict[str, str]:
        return {key: task.best for key, task in sorted(self.tasks.items())}

    @classmethod
    def _is_at(cls, path: Path) -> bool:
        try:
            return bool(cls.read(path))
        except KilnError:
            return False
