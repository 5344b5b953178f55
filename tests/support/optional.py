"""Tools that no package registry gives every machine, and the tests that skip without them."""

import os
from pathlib import Path

import pytest

from tensorkiln.support.tools import locate

needs_renode = pytest.mark.skipif(not locate("renode"), reason="install Renode; see docs/boards.md")
needs_zephyr = pytest.mark.skipif(
    not os.environ.get("ZEPHYR_BASE"), reason="set ZEPHYR_BASE to a Zephyr tree; see docs/zephyr.md"
)


def zephyr_module(path):
    return Path(os.environ["ZEPHYR_BASE"]).parent / "modules" / path
