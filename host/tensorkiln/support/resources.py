"""The firmware sources, templates and board files that ship with the package."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package; a checkout keeps them at its top.
ROOT = PACKAGE / "share" if (PACKAGE / "share").is_dir() else PACKAGE.parents[1]
BOARDS = ROOT / "boards"
CMAKE_MODULE = ROOT / "cmake/tensorkiln.cmake"
FIRMWARE = ROOT / "firmware"
TEMPLATES = ROOT / "templates"
