"""Where a test's board comes from. A test holds it from its first deployment to its end."""

import abc
import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from tensorkiln.board_options import ConnectionOptions
from tensorkiln.errors import RigError
from tensorkiln.flash import usb
from tensorkiln.flash.deployment import deploy_project
from tensorkiln.flash.emulator import Emulator
from tensorkiln.hil.hardware_map import Unit
from tensorkiln.project.project import Project
from tensorkiln.rpc.device import DEFAULT_TIMEOUT, Device
from tensorkiln.support.cache import digest


class Rig(abc.ABC):
    @abc.abstractmethod
    def connect(self, project: Project, restart: bool) -> Device:
        """A device that runs the project from its initial state. `restart` forces a fresh start."""

    def release(self) -> None:  # noqa: B027
        """The test is over."""

    def mark_broken(self, reason: str) -> None:  # noqa: B027
        """The board that is held has failed twice, so later tests need not wait for it."""

    def close(self) -> None:
        self.release()


class EmulatedRig(Rig):
    """One emulator, which lives on from test to test as a board would."""

    def __init__(self) -> None:
        self._emulator: Emulator | None = None
        self._build_id = ""

    def connect(self, project: Project, restart: bool) -> Device:
        if restart or project.build_id != self._build_id:
            self.close()
        is_fresh = self._emulator is None
        self._emulator = self._emulator or Emulator(project.board, project.elf)
        self._build_id = project.build_id
        device = self._emulator.connect(DEFAULT_TIMEOUT)
        device.was_flashed = is_fresh
        device.reset()
        return device

    def mark_broken(self, reason: str) -> None:
        self.close()

    def close(self) -> None:
        if self._emulator:
            self._emulator.close()
        self._emulator = None


class LocalRig(Rig):
    """Boards of one type on this machine. The kernel frees the locks of a killed job."""

    def __init__(self, units: Sequence[Unit], lock_folder: Path, wait: float) -> None:
        self._units, self._lock_folder, self._wait = list(units), lock_folder, wait
        self._locks = contextlib.ExitStack()
        self._held: Unit | None = None
        self._last_failure = ""

    def connect(self, project: Project, restart: bool) -> Device:
        unit = self._held = self._held or self._acquire(project.board.programming.usb)
        connection = ConnectionOptions(unit.port, unit.baud, unit.probe, unit.runner, force=restart)
        return deploy_project(project, connection)

    def release(self) -> None:
        self._held = None
        self._locks.close()

    def mark_broken(self, reason: str) -> None:
        if self._held in self._units:
            self._units.remove(self._held)
        self._last_failure = reason

    def _acquire(self, ids: Sequence[str]) -> Unit:
        if not self._units:
            raise RigError(f"not tried, since in an earlier test {self._last_failure}")
        deadline = time.monotonic() + self._wait
        while not (unit := next((u for u in self._units if self._try_lock(u, ids)), None)):
            if time.monotonic() > deadline:
                held = ", ".join(map(str, self._units))
                raise RigError(f"other jobs have held {held} for {self._wait:g} s (--kiln-wait)")
            time.sleep(0.05)
        self._units.sort(
            key=lambda other: other != unit
        )  # first next time: it may need no flashing
        return unit

    def _try_lock(self, unit: Unit, ids: Sequence[str]) -> bool:
        try:
            with contextlib.suppress(FileExistsError):
                self._lock_folder.mkdir(parents=True)
                self._lock_folder.chmod(0o777)  # jobs may run as different users
            for resource in unit.resources(usb.attached(), ids or usb.KNOWN_PROBES):
                path = self._lock_folder / f"{digest(resource)}.lock"
                self._locks.enter_context(FileLock(path, timeout=0, mode=0o666))
        except Timeout:
            self._locks.close()
            return False
        except OSError as error:
            raise RigError(f"cannot lock a board in {self._lock_folder}: {error}") from None
        return True
