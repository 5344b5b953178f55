import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support import DIGITS


@pytest.fixture
def stored(tmp_path):
    """A user's folder with all that the first release wrote. record.py says how."""
    folder = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")
    with tarfile.open(folder / "folders.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    shutil.copy(DIGITS, folder)
    return folder


@pytest.fixture
def readings(stored):
    """What that release made of the TOML files, and its scores for seven.npy."""
    return json.loads((stored / "readings.json").read_text())
