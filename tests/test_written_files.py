"""Single files are overwritten only while they are untouched, and writing leaves no litter."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

import tensorkiln as tk
from tensorkiln.errors import InputError, OutputError
from tensorkiln.profiling import page
from tensorkiln.support.seals import BLANK, write_sealed
from tests.support import DIGITS

KILLED = """import os, pathlib, sys
import tensorkiln as tk
from tensorkiln.support.seals import BLANK, write_sealed

moves, replace = iter(range(9)), pathlib.Path.replace
def replace_or_die(*paths):
    return os.kill(os.getpid(), 9) if next(moves) == {moves} else replace(*paths)
pathlib.Path.replace = replace_or_die
{action}"""


def kill_during(action, folder, moves=0):
    program = KILLED.format(action=action, moves=moves)
    done = subprocess.run([sys.executable, "-c", program], cwd=folder)
    assert done.returncode == -signal.SIGKILL
    (staging,) = folder.glob(".kiln-*/")
    return staging


@pytest.mark.parametrize("name", ["report.html", "model.tar"])
def test_an_edited_file_is_kept(tmp_path, name):
    path = tmp_path / name
    if name.endswith(".tar"):
        write = partial(tk.compile, DIGITS, output=path)
    else:
        write = partial(page.save, tk.profile(DIGITS, "host"), path)
    write()
    write()
    edited = path.read_bytes().replace(b"digits", b"digiTs", 1)
    path.write_bytes(edited)
    with pytest.raises(OutputError, match=f"{name}.*edited since"):
        write()
    assert path.read_bytes() == edited


def test_other_line_endings_are_no_edit(tmp_path):
    path = tmp_path / "page.html"
    write_sealed(path, f"one\n{BLANK}\n".encode())
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    write_sealed(path, f"two\n{BLANK}\n".encode())
    assert path.read_text().startswith("two")


@pytest.mark.parametrize("is_number_reused", [False, True])
def test_what_a_killed_command_left_goes_with_the_next_write(tmp_path, is_number_reused):
    staging = kill_during("write_sealed(pathlib.Path('a.html'), BLANK.encode())", tmp_path)
    if is_number_reused:  # by a process that is alive, as after a restart
        os.utime(staging.rename(tmp_path / f".kiln-{os.getppid()}.abcdefgh"), (1, 1))
    write_sealed(tmp_path / "b.html", BLANK.encode())
    assert [path.name for path in tmp_path.iterdir()] == ["b.html"]


def test_a_write_in_progress_is_left_alone(tmp_path):
    (staging := tmp_path / f".kiln-{os.getppid()}.abcdefgh").mkdir()
    write_sealed(tmp_path / "b.html", BLANK.encode())
    assert staging.exists()


def test_a_half_written_bundle_stays_refused_until_it_is_compiled_again(tmp_path):
    other = tk.compile(DIGITS.with_name("digits_float.tflite"), name="digits")
    tk.compile(DIGITS, output=tmp_path)
    kill_during(f"tk.Bundle.open({str(other.path)!r}).save('.')", tmp_path, moves=2)
    write_sealed(tmp_path / "b.html", BLANK.encode())
    with pytest.raises(InputError, match="interrupted"):
        tk.Bundle.open(tmp_path)
    tk.compile(DIGITS, output=tmp_path)
    assert not list(tmp_path.glob(".kiln-*/"))
