"""QEMU standing in for a board on the desk: blank, halted, with a UART and a debug port."""

import contextlib
import socket
import subprocess
from dataclasses import dataclass

import psutil


@dataclass
class BlankBoard:
    port: str
    probe: str
    process: subprocess.Popen


@contextlib.contextmanager
def blank_board(machine, *options, program="qemu-system-arm"):
    with contextlib.ExitStack() as stack:
        uart, stub = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in "ab")
        command = [program, "-machine", machine, "-display", "none", "-nic", "none", "-S"]
        for name, listener in (("uart", uart), ("stub", stub)):
            settings = f"id={name},fd={listener.fileno()},server=on,wait=off,nodelay=on"
            command += ["-chardev", f"socket,{settings}"]
        command += ["-serial", "chardev:uart", "-gdb", "chardev:stub", "-monitor", "none", *options]
        process = subprocess.Popen(command, pass_fds=[uart.fileno(), stub.fileno()])
        uart_at, stub_at = (f"127.0.0.1:{end.getsockname()[1]}" for end in (uart, stub))
    with process:
        try:
            yield BlankBoard(f"socket://{uart_at}", stub_at, process)
        finally:
            process.kill()


def listening_addresses(pids):
    sockets = [each for pid in pids for each in psutil.Process(int(pid)).net_connections()]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
