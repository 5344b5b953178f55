"""These hold for whichever QEMU is first on PATH."""

import pytest

from tensorkiln.meter.cycles import obstacle, plugin_interface
from tensorkiln.meter.rig import RIGS


@pytest.mark.parametrize(
    ("release", "interface"),
    [("7.2.22", 1), ("8.2.2", 1), ("9.0.0", 2), ("10.0.13", 2), ("11.0.1", 2), ("11.1.3", 7)],
)
def test_the_plugin_interface_of_each_release(release, interface):
    assert plugin_interface(f"QEMU emulator version {release} (Debian 1:{release})") == interface


def test_the_plugin_loads():
    assert obstacle(RIGS["cortex-m4"]) is None
