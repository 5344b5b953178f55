"""Boards on other machines, shared out by a labgrid coordinator."""

import importlib.util
import json
import subprocess
import sys
from typing import Any

from tensorkiln.board_options import ConnectionOptions
from tensorkiln.errors import RigError
from tensorkiln.flash.deployment import deploy_project
from tensorkiln.hil.rigs import Rig
from tensorkiln.project.project import Project
from tensorkiln.rpc.device import Device
from tensorkiln.support.extras import install_command


class LabgridRig(Rig):
    """A process of its own holds the place, and gives it back even if this one is killed."""

    def __init__(self, coordinator: str, board: str, wait: float) -> None:
        self._request = {"coordinator": coordinator, "board": board, "wait": wait}
        self._holder: subprocess.Popen[str] | None = None
        self._place: dict[str, Any] = {}
        self._broken: dict[str, str] = {}  # why, by place

    def connect(self, project: Project, restart: bool) -> Device:
        place = self._place = self._place or self._acquire()
        gdb = ConnectionOptions(port=place["port"], probe=place["gdb"], runner="gdb", force=restart)
        return deploy_project(project, gdb)

    def release(self) -> None:
        if self._holder:
            self._holder.communicate()
        self._holder, self._place = None, {}

    def mark_broken(self, reason: str) -> None:
        if self._place:
            self._broken[self._place["name"]] = reason

    def _acquire(self) -> dict[str, Any]:
        if not importlib.util.find_spec("labgrid"):
            raise RigError(f"labgrid is not installed; run `{install_command('labgrid')}`")
        request = json.dumps(self._request | {"broken": self._broken})
        self._holder = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorkiln.hil.labgrid_holder", request],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # so that it outlives a kill of the job's process group
        )
        assert self._holder.stdout
        answer = json.loads(self._holder.stdout.readline() or '{"error": "its client crashed"}')
        if "error" in answer:
            self.release()
            raise RigError(f"labgrid at {self._request['coordinator']}: {answer['error']}")
        return dict(answer)
