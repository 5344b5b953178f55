"""A tuning file: what was measured for each distinct layer, and which schedule won."""

import json
import re
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from tensorkiln.bundle import read_versioned
from tensorkiln.errors import InputError, KilnError
from tensorkiln.support.folders import check_file, write_file

FORMAT = 2

# Format 1 named a schedule by its description.
_METHODS_IN_1 = {
    "SMLAD": "smlad",
    "SMLAD on bytes": "smlad-bytes",
    "SMLAD, 4 channels by 2 taps": "smlad-rows",
    "VFMA on vectors": "vfma-vectors",
    "VMLADAV": "vmladav",
    "VMUL and VADD": "vmul-vadd",
    "VMULL, 8 channels": "vmull-rows",
    "two products a multiply": "packed",
}
_SCHEDULE_IN_1 = re.compile(
    r"(?P<method>.+?)(, (?P<pixels>\d+) pixel\(s\) "
    r"(by (?P<filters>\d+) filter\(s\)|(?P<rows>of a channel)))?(, (?P<ungrouped>ungrouped))?"
    r"(, in (?P<passes>\d+) passes)?(, (?P<unroll>[\d.]+) times the unrolling)?"
)


class TaskRecord(pydantic.BaseModel):
    start: str  # the schedule that the search began with
    best: str
    checksum: list[float] = []  # of the output under `start`
    trials: dict[str, int | str] = {}  # by schedule: its cycles, or why it was thrown out


class TuningFile(pydantic.BaseModel):
    format: Literal[1, 2] = 2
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
            records = cls.model_validate(read_versioned(path, FORMAT))
        except pydantic.ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(
                f"{path} is not a tuning file: `{place}` is wrong or missing"
            ) from None
        if records.format == 1:
            records.format, records.tasks = 2, _tasks_from_1(records.tasks)
        return records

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


def _tasks_from_1(tasks: dict[str, TaskRecord]) -> dict[str, TaskRecord]:
    """A channels-first task is now the channels-last one of its shape, unless the file has both."""
    migrated = {}
    for name, task in tasks.items():
        plain = name.replace(" planar", "")
        migrated[name if plain in tasks else plain] = TaskRecord(
            start=_key_from_1(task.start),
            best=_key_from_1(task.best),
            checksum=task.checksum if plain == name else [],  # it depends on the layout
            trials={_key_from_1(schedule): result for schedule, result in task.trials.items()},
        )
    return migrated


def _key_from_1(schedule: str) -> str:
    if not (found := _SCHEDULE_IN_1.fullmatch(schedule)):
        return schedule
    method = _METHODS_IN_1.get(found["method"], found["method"])
    kinds = [kind for kind in ("rows", "ungrouped") if found[kind]]
    choices = [n for n in ("pixels", "filters", "passes", "unroll") if found[n] not in (None, "1")]
    return " ".join(["-".join([method, *kinds]), *(f"{n}={found[n]}" for n in choices)])
