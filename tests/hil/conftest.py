import os
import shutil

import pytest

from tests.support import DIGITS, TEST_CALLS

_PRELUDE = """
import os, signal, time
from pathlib import Path
import numpy as np, pytest

SEVEN = np.load("seven.npy")

def record(*words):
    with open("record", "a") as file:
        print(*words, file=file)
"""


@pytest.fixture
def project(pytester, monkeypatch):
    """A user's folder with the digits model. `project(source)` writes its tests."""
    for path in (
        DIGITS,
        DIGITS.with_name("seven.npy"),
        DIGITS.with_name("held_out.npz"),
        TEST_CALLS,
    ):
        shutil.copy(path, pytester.path)
    monkeypatch.setitem(os.environ, "COLUMNS", "200")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:labgrid")  # its import takes most of a second

    def write(source):
        pytester.makepyfile(test_user=source)
        file = pytester.path / "test_user.py"
        file.write_text(_PRELUDE + file.read_text())

    return write


@pytest.fixture
def recorded(pytester):
    return lambda: [line.split() for line in (pytester.path / "record").read_text().splitlines()]
