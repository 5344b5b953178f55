"""Runs an image in QEMU, in Renode or as a native process, with its UART on a local port."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

from tensorkiln.boards import ICOUNT_SHIFT, Board
from tensorkiln.errors import BoardError, DeviceError, PortError, PortLostError
from tensorkiln.flash import renode
from tensorkiln.rpc.device import Device
from tensorkiln.support.tools import find_tool, last_lines

# Kills the process's group when the pipe from us closes, which it does even if we are killed.
_GUARD = 'read _; kill -9 "-$0"'
_RENODE_SECONDS = 120  # to start, on a busy machine


class Emulator:
    """A booted board, until it is closed or this process ends."""

    def __init__(self, board: Board, elf: Path) -> None:
        check_can_emulate(board)
        self._elf, self._timeout_factor = elf, 1
        self._ns_per_instruction = None if board.is_native else 2**ICOUNT_SHIFT
        with contextlib.ExitStack() as self._cleanup:
            self._log = self._cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            if board.is_emulated or not (board.emulate and board.emulate.renode):
                self._boot_on_socket(board, elf.resolve())
            else:
                self._boot_in_renode(board, elf.resolve())
            self._cleanup = self._cleanup.pop_all()

    def _boot_on_socket(self, board: Board, elf: Path) -> None:
        # We listen and hand the socket over, so nobody can take the port in between.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port, line = f"socket://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
            if board.is_native:
                self._boot([str(elf)], stdin=line, descriptors=(line,))
            else:
                self._boot(_qemu_command(board, elf, line), descriptors=(line,))

    def _boot_in_renode(self, board: Board, elf: Path) -> None:
        """The UART is a pseudo-terminal, because Renode's sockets listen on every address."""
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kiln-")))
        self.port, self._ns_per_instruction = str(folder / renode.LINE), renode.NS_PER_INSTRUCTION
        self._timeout_factor = renode.TIMEOUT_FACTOR
        command = renode.prepare(folder, board, elf)
        self._boot(command, subprocess.PIPE, environment={"TMPDIR": str(folder)})
        deadline = time.monotonic() + _RENODE_SECONDS
        while not renode.has_started(self._output()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise DeviceError(f"Renode did not start:\n{last_lines(self._output(), 6)}")
            time.sleep(0.05)
        renode.check_start(self._output(), board)

    def _boot(
        self,
        command: list[str],
        stdin: int = subprocess.DEVNULL,
        descriptors: tuple[int, ...] = (),
        environment: Mapping[str, str] = {},
    ) -> None:
        self._name = Path(command[0]).name
        try:
            self.process = self._start(command, stdin, descriptors, environment)
        except OSError as error:
            raise DeviceError(f"cannot start {command[0]}: {error.strerror}") from None
        self._start(["/bin/sh", "-c", _GUARD, str(self.process.pid)], subprocess.PIPE, (), {})

    def _start(
        self,
        command: list[str],
        stdin: int,
        descriptors: tuple[int, ...],
        environment: Mapping[str, str],
    ) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            command,
            stdin=stdin,
            stdout=self._log,
            stderr=self._log,
            pass_fds=descriptors,
            env={**os.environ, **environment},
            start_new_session=True,  # Ctrl-C is ours to handle
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(_kill, process)
        return process

    def _output(self) -> str:
        """Reads the emulator's log without moving the file position, which the two share."""
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def connect(self, timeout: float) -> Device:
        try:
            device = Device(self.port, timeout=timeout * self._timeout_factor, elf=self._elf)
        except (DeviceError, PortError):
            with contextlib.suppress(subprocess.TimeoutExpired):  # it runs, so it is not the cause
                raise self.wait(timeout=0.2) from None
            raise
        # An image for a real board does not know that its clock now counts instructions.
        device.info = replace(device.info, ns_per_instruction=self._ns_per_instruction)
        return device

    def wait(self, timeout: float | None = None) -> DeviceError:
        """Waits until the emulator stops by itself, and returns why it did."""
        status, said = self.process.wait(timeout), last_lines(self._output(), 4)
        return PortLostError(f"{self._name} stopped with status {status}\n{said}".strip())

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_can_emulate(board: Board) -> None:
    if not (board.is_emulated or board.emulate):
        raise BoardError(
            f"{board.name}'s image cannot be emulated: its board file has no [emulate] table. "
            "`kiln profile --emulate` needs none."
        )
    if board.zephyr and board.zephyr.usb and not board.bare_metal:
        raise BoardError(f"the emulator of {board.name} has no USB; build with --no-usb")


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With its children, since Renode's launcher may be a script."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


def _qemu_command(board: Board, elf: Path, listener: int) -> list[str]:
    program, *machine = board.emulator_command
    return [
        *(find_tool(program), *machine, "-kernel", str(elf)),
        *("-display", "none", "-monitor", "none", "-nic", "none"),
        *("-icount", f"shift={ICOUNT_SHIFT},sleep=on"),
        *("-chardev", f"socket,id=uart,fd={listener},server=on,wait=off,nodelay=on"),
        *("-serial", "chardev:uart"),
    ]
