"""Finds and runs the outside programs that Tensorkiln drives."""

import contextlib
import functools
import os
import shutil
import signal
import site
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorkiln.errors import KilnError, MissingToolError
from tensorkiln.support.extras import install_command

INSTALL = {
    "arm-none-eabi-gcc": "apt install gcc-arm-none-eabi libnewlib-arm-none-eabi",
    "cc": "apt install gcc libc6-dev",
    "cmake": "pip install cmake",
    "gdb-multiarch": "apt install gdb-multiarch",
    "ninja": "pip install ninja",
    "openocd": "apt install openocd",
    "pyocd": install_command("pyocd"),
    "qemu-system-arm": "apt install qemu-system-arm",
    "qemu-system-riscv32": "apt install qemu-system-misc",
    "renode": "conda install -c conda-forge renode-cli",
    "riscv64-unknown-elf-gcc": "apt install gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf",
    "west": install_command("zephyr"),
}


def search_path() -> str:
    """PATH, and then this Python's programs, as its environment need not be activated."""
    folders = [os.environ.get("PATH", ""), sysconfig.get_path("scripts")]
    if site.ENABLE_USER_SITE:  # where `pip install --user` puts them
        folders.append(sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")))
    return os.pathsep.join(folders)


def locate(*names: str) -> str | None:
    return next(filter(None, (shutil.which(name, path=search_path()) for name in names)), None)


def find_tool(name: str, *alternatives: str) -> str:
    if found := locate(name, *alternatives):
        return found
    raise MissingToolError(f"{name} was not found; {install_hint(name)}")


@functools.cache
def find_dependency(name: str) -> str:
    """The program from the Python package of that name, as the system's may be too old."""
    from importlib import metadata  # slow to import, and only builds need it

    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files(name) or []:
            if file.name == name and (found := shutil.which(str(file.locate()))):
                return found
    return find_tool(name)


def install_hint(name: str) -> str:
    return f"install it with `{INSTALL[name]}`" if name in INSTALL else "put it on PATH"


def run_tool(
    command: Sequence[str | Path],
    failure: type[KilnError],
    *,
    folder: Path | None = None,
    environment: Mapping[str, str] = {},
    timeout: float | None = None,
) -> str:
    """Returns what the program printed. If it fails or hangs, that ends up in `failure`."""
    name = Path(command[0]).name
    with subprocess.Popen(
        [find_tool(str(command[0])), *command[1:]],
        cwd=folder,
        env={**os.environ, "PATH": search_path(), **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that its own children can be stopped with it
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            said = last_lines(process.communicate()[0])
            raise failure(f"{name} did not finish within {timeout:g} s:\n{said}") from None
    if process.returncode:
        error_with_log = failure(f"{name} failed:\n{last_lines(output)}")
        error_with_log.log = output
        raise error_with_log
    return output


def last_lines(text: str, count: int = 12, width: int = 200) -> str:
    lines = [line[:width] for line in text.splitlines() if line.strip()]
    return "\n".join(f"  {line}" for line in lines[-count:])
