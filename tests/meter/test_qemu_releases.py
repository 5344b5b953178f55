"""These hold for whichever QEMU is first on PATH."""

import pytest

from tensorkiln.meter.cycles import _settings, obstacle, plugin_interface
from tensorkiln.meter.rig import RIGS
from tests.support import run


@pytest.mark.parametrize(
    ("release", "interface"),
    [("7.2.22", 1), ("8.2.2", 1), ("9.0.0", 2), ("10.0.13", 2), ("11.0.1", 2), ("11.1.3", 7)],
)
def test_the_plugin_interface_of_each_release(release, interface):
    assert plugin_interface(f"QEMU emulator version {release} (Debian 1:{release})") == interface


def test_the_plugin_loads():
    assert obstacle(RIGS["cortex-m4"]) is None


def test_falling_through_the_end_of_a_page_is_no_jump(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.s").write_text(
        """.syntax unified; .thumb
        .word 0x20001000, 0x3f9
        .org 0x3f8
        nop; nop; nop; nop.w; nop; b 1f
        1: movs r0, 0x18; ldr r1, =0x20026; bkpt 0xab"""
    )
    run("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-nostdlib", "-Wl,-Ttext=0,-e0", "a.s")
    opens = {0x3F8: 1, 0x3FA: -1, 0x3FC: -1, 0x3FE: -1, 0x402: -1, 0x404: -1, 0x406: 0}
    (tmp_path / "prices").write_text("".join(f"{at:x} 1 {n} 0\n" for at, n in opens.items()))
    qemu = RIGS["cortex-m4"].qemu
    quiet = ["-display", "none", "-nic", "none", "-semihosting"]
    run(*qemu, *quiet, "-plugin", _settings(qemu[0], 100), "-kernel", "a.out")
    assert (tmp_path / "bill").read_text().split() == ["106", "0", "0"], "only the entry is a jump"
