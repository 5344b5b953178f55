"""Runs an image in QEMU or as a native process, with its UART on a loopback socket."""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from tensorkiln.boards import ICOUNT_SHIFT, Board
from tensorkiln.errors import DeviceError, PortError, PortLostError
from tensorkiln.rpc.device import Device
from tensorkiln.support.tools import find_tool, last_lines

# Kills the process when the pipe from us closes, which it does even if we are killed.
_GUARD = 'read _; kill -9 "$0"'


class Emulator:
    """A booted board, until it is closed or this process ends."""

    def __init__(self, board: Board, elf: Path) -> None:
        self._elf, self._cleanup = elf, contextlib.ExitStack()
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        # We listen and hand the socket over, so nobody can take the port in between.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = f"socket://127.0.0.1:{listener.getsockname()[1]}"
            self._command = _command(board, elf.resolve(), listener.fileno())
            try:
                self.process = self._start(
                    self._command,
                    stdin=listener if board.is_native else subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                )
            except OSError as error:
                raise DeviceError(f"cannot start {self._command[0]}: {error.strerror}") from None
        self._start(["/bin/sh", "-c", _GUARD, str(self.process.pid)], stdin=subprocess.PIPE)

    def _start(
        self, command: list[str], stdin: int | socket.socket, pass_fds: list[int] | None = None
    ) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            command,
            stdin=stdin if isinstance(stdin, int) else stdin.fileno(),
            stdout=self._log,
            stderr=self._log,
            pass_fds=pass_fds or [],
            start_new_session=True,  # Ctrl-C is ours to handle
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def connect(self, timeout: float) -> Device:
        try:
            return Device(self.port, timeout=timeout, elf=self._elf)
        except (DeviceError, PortError):
            with contextlib.suppress(subprocess.TimeoutExpired):  # it runs, so it is not the cause
                raise self.wait(timeout=0.2) from None
            raise

    def wait(self, timeout: float | None = None) -> DeviceError:
        """Waits until the emulator stops by itself, and returns why it did."""
        status = self.process.wait(timeout)
        self._log.seek(0)
        name, said = Path(self._command[0]).name, last_lines(self._log.read(), 4)
        return PortLostError(f"{name} stopped with status {status}\n{said}".strip())

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _command(board: Board, elf: Path, listener: int) -> list[str]:
    if board.emulator is None:
        return [str(elf)]
    program, *machine = board.emulator.command
    return [
        *(find_tool(program), *machine, "-kernel", str(elf)),
        *("-display", "none", "-monitor", "none", "-nic", "none"),
        *("-icount", f"shift={ICOUNT_SHIFT},sleep=on"),
        *("-chardev", f"socket,id=uart,fd={listener},server=on,wait=off,nodelay=on"),
        *("-serial", "chardev:uart"),
    ]
