import json
import os
import socket
import struct
import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import errors
from tensorkiln.boards import find_board, shipped_boards
from tensorkiln.flash import usb
from tensorkiln.flash.drives import copy_to_drive, to_uf2
from tensorkiln.flash.runners import Job, openocd_command
from tests.support import DIGITS, ROOT, TEST_CALLS, assert_refused, kiln, run
from tests.support.onnx_models import onnx_model
from tests.support.optional import some
from tests.support.qemu import blank_board
from tests.support.relay import Relay
from tests.support.tflite_models import reference

REAL = {"microbit": "microbit", "stm32f405": "netduinoplus2"}
BOARDS = [find_board(name) for name in shipped_boards()]


@pytest.mark.parametrize("name", some(REAL, every=2))
def test_a_whole_programming_cycle(name, tmp_path):
    """The very image for the real board, through GDB into a blank chip."""
    x = np.random.default_rng(0).integers(-128, -40, (4, 1, 8, 8, 1), np.int8)
    with blank_board(REAL[name]) as chip:
        where = ["--runner", "gdb", "--probe", chip.probe, "--port", chip.port]

        def flash(*arguments):
            done = kiln("flash", *arguments, *where, "--json")
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)["flashed"]

        assert flash(DIGITS, "--board", name)
        assert not flash(DIGITS, "--board", name)
        assert flash(DIGITS, "--board", name, "--force")
        assert flash(tk.build(DIGITS, name, functions=[TEST_CALLS], output=tmp_path).path)
        with tk.connect(chip.port) as device:
            np.testing.assert_array_equal(device.run(x), reference(DIGITS, [x])[0])
            assert device.call("count") == 1001, ".data was not copied"
            assert device.info.board == name


def test_the_stm32_is_set_up_as_silicon_needs(tmp_path):
    """QEMU has no clocks or pins there, but logs what is written to them."""
    log, project = tmp_path / "writes", tk.build(DIGITS, "stm32f405")
    with blank_board("netduinoplus2", "-d", "unimp", "-D", log) as chip:
        tk.deploy(project, runner="gdb", probe=chip.probe, port=chip.port).close()
        gdb = ["gdb-multiarch", "-batch", project.elf, "-ex", f"target remote {chip.probe}"]
        divider = int(run(*gdb, "-ex", "p *(int *)0x40011008").partition(b"$1 = ")[2].split()[0])
    written = {}
    for line in log.read_text().splitlines():
        if "device write" in line:
            offset, value = (int(word.strip(",)"), 16) for word in line.split()[-3::2])
            key = line.partition(":")[0], offset
            written[key] = written.get(key, 0) | value
    pll = written["RCC", 0x04]
    m, n, p = pll & 63, pll >> 6 & 511, 2 * (pll >> 16 & 3) + 2
    assert 1 <= 16 / m <= 2
    assert 100 <= 16 / m * n <= 432
    assert 16 / m * n / p == 168
    assert written["Flash Int", 0x00] & 7 == 5, "wait states"
    assert 84e6 / divider == pytest.approx(115200, rel=0.005)
    assert (written["GPIOA", 0x00], written["GPIOA", 0x24]) == (0b1010 << 18, 0x770)


@pytest.fixture
def no_server():
    """An address that is ours, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_an_image_that_does_not_fit_is_refused_before_any_flashing(tmp_path, no_server):
    model = onnx_model(tmp_path / "m.onnx", "(float[9000] x) => (float[9000] y) { y = Neg(x) }")
    done = kiln("flash", model, "--board", "microbit", "--runner", "gdb", "--probe", no_server)
    assert_refused(done, "does not fit microbit", "peak at layer #0 Neg")


def test_a_gdb_server_that_is_absent_or_hangs(no_server):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        probe = f"127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(errors.FlashError, match="did not finish within 1 s"):
            tk.deploy(DIGITS, "microbit", runner="gdb", probe=probe, flash_timeout=1)
    with pytest.raises(errors.FlashError, match="refused"):
        tk.deploy(DIGITS, "microbit", runner="gdb", probe=no_server)


def test_a_busy_port_is_reported_before_flashing(no_server):
    with tk.deploy(DIGITS, "host") as other:
        other.disconnect()
        with Relay(other.port, "pty") as relay, tk.connect(relay.port):  # noqa: SIM117
            with pytest.raises(errors.PortBusyError):
                tk.deploy(DIGITS, "microbit", port=relay.port, runner="gdb", probe=no_server)


@pytest.mark.parametrize(
    "board", [b for b in BOARDS if b.programming.openocd], ids=lambda b: b.name
)
def test_openocd_accepts_our_configuration(board):
    job = Job(tk.build(DIGITS, board.name), "openocd", 'no "such" [probe]', 20)
    *configuration, _program = openocd_command(job)
    said = subprocess.run([*configuration, "echo [flash list]; shutdown"], capture_output=True)
    assert said.returncode == 0, said.stderr
    assert b".flash driver " in said.stderr
    complaint = "Invalid serial number" if board.name == "nrf52840" else "did not find the debug"
    with pytest.raises(errors.FlashError, match=complaint):  # a J-Link's is all digits
        tk.deploy(job.project, runner="openocd", probe=job.probe)


@pytest.mark.parametrize("board", [b for b in BOARDS if b.programming.pyocd], ids=lambda b: b.name)
def test_pyocd_knows_our_target_and_does_not_wait(board):
    from pyocd.target.builtin import BUILTIN_TARGETS

    flash = BUILTIN_TARGETS[board.programming.pyocd].MEMORY_MAP.get_boot_memory()
    assert (flash.start, flash.length) == (board.flash.origin, board.flash.bytes)
    with pytest.raises(errors.FlashError, match="pyocd did not find the debug probe"):
        tk.deploy(DIGITS, board.name, runner="pyocd", probe="no-such-probe", flash_timeout=60)


def test_no_board_attached(monkeypatch, tmp_path):
    monkeypatch.setattr("tensorkiln.flash.usb.attached", list)
    with pytest.raises(errors.ProbeError, match="no stm32f405 is attached"):
        tk.deploy(DIGITS, "stm32f405")
    with pytest.raises(errors.ProbeError, match=r"no drive with MICROBIT\.HTM"):
        tk.deploy(DIGITS, "microbit", probe=str(tmp_path))


def test_a_missing_runner_names_its_package(tmp_path):
    project = tk.build(DIGITS, "stm32f405")
    done = kiln("flash", project.path, "--probe", "1", env=os.environ | {"PATH": str(tmp_path)})
    assert_refused(done, "apt install openocd")


def test_what_is_copied_to_a_drive_boots(tmp_path):
    (tmp_path / "MICROBIT.HTM").touch()
    copy_to_drive(tk.build(DIGITS, "microbit"), str(tmp_path))
    with blank_board("microbit", "-device", f"loader,file={tmp_path}/firmware.hex") as chip:
        run(
            "gdb-multiarch",
            "-batch",
            "-ex",
            f"target remote {chip.probe}",
            "-ex",
            "monitor system_reset",
            "-ex",
            "detach",
        )
        with tk.connect(chip.port) as device:
            assert device.run(np.load(DIGITS.with_name("seven.npy"))).argmax() == 7


def test_uf2_blocks():
    data = bytes(range(256)) + b"end"
    blocks = list(struct.iter_unpack("<4s7I476sI", to_uf2(data, 0x1000_0000, 0xE48BFF56)))
    assert [block[:8] for block in blocks] == [
        (b"UF2\n", 0x9E5D5157, 0x2000, 0x1000_0000 + 256 * n, 256, n, 2, 0xE48BFF56) for n in (0, 1)
    ]
    assert b"".join(block[8][:256] for block in blocks).rstrip(b"\0") == data
    assert {block[9] for block in blocks} == {0x0AB16F30}


def test_a_users_board_with_a_port_of_its_own(tmp_path):
    (tmp_path / "my_uart.c").write_bytes((ROOT / "firmware/ports/cmsdk_uart.c").read_bytes())
    text = (ROOT / "boards/qemu-m4.toml").read_text().replace("cmsdk_uart.c", "my_uart.c")
    text = text.replace("an386", "an500").replace("cortex-m4", "cortex-m7")
    (tmp_path / "mine.toml").write_text(text)
    with tk.deploy(DIGITS, tmp_path / "mine.toml") as device:
        assert (device.info.board, device.info.cpu) == ("mine", "cortex-m7")
        assert device.run(np.load(DIGITS.with_name("seven.npy"))).argmax() == 7


def test_daplinks_complaint_is_passed_on(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkiln.flash.drives._REMOUNT_SECONDS", 0)
    for name in ("MICROBIT.HTM", "DETAILS.TXT", "FAIL.TXT"):
        (tmp_path / name).write_text("The transfer timed out.")
    with pytest.raises(errors.FlashError, match="did not take the image: The transfer timed out"):
        copy_to_drive(tk.build(DIGITS, "microbit"), str(tmp_path))


@pytest.mark.parametrize("board", ["stm32l4r5", "nrf52840", "microbit"])
def test_with_a_port_but_no_probe_it_says_so(board, tmp_path):
    runner = "pyocd" if board == "microbit" else "openocd"
    if usb.choose_probe(usb.attached(), usb.KNOWN_PROBES):
        pytest.skip("a probe is attached, and its board would be overwritten")
    done = kiln("flash", DIGITS, "--board", board, "--runner", runner, "--port", tmp_path / "tty")
    assert_refused(done, f"no {board} is attached: {runner} did not find a debug probe")
    assert len(done.stderr.splitlines()) == 1
