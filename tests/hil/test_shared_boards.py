"""Several jobs on the same boards: through a hardware map, and through a real labgrid."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

from tensorkiln.errors import BoardError
from tensorkiln.flash.usb import UsbDevice
from tensorkiln.hil.hardware_map import HardwareMap, Unit
from tests.support import ROOT, run
from tests.support.optional import only_in_sweep
from tests.support.qemu import blank_board

TAKE_TURNS = """
    @pytest.mark.parametrize("turn", range(4))
    def test_it(kiln, turn):
        device = kiln.deploy("digits.tflite", name=os.environ["JOB"])
        start = time.time()
        time.sleep(0.5)
        assert device.run(SEVEN).argmax() == 7
        assert device.info.model == os.environ["JOB"]
        record(device.port, start, time.time())"""

HOLD = """
    def test_it(kiln):
        record(kiln.deploy("digits.tflite").port)
        time.sleep(float(os.environ.get("HOLD", 0)))"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def start_job(*options, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", *options],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.fixture
def chips():
    with blank_board("netduinoplus2") as one, blank_board("netduinoplus2") as two:
        yield one, two


@pytest.fixture
def by_map(pytester, chips):
    entries = [
        f'[[boards]]\nboard = "stm32f405"\nrunner = "gdb"\nport = "{c.port}"\nprobe = "{c.probe}"\n'
        for c in chips
    ]
    pytester.makefile(".toml", rig='format = 1\nlock_folder = "locks"\n' + "".join(entries))
    return ["--kiln-hardware-map=rig.toml"]


@pytest.fixture
def by_labgrid(pytester, chips):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    groups = [
        f"chip{index}:\n"
        f"  NetworkSerialPort: {{host: 127.0.0.1, port: {chip.port.split(':')[2]}, "
        "protocol: raw}\n"
        f"  gdb: {{cls: NetworkService, address: 127.0.0.1, port: {chip.probe.split(':')[1]}, "
        "username: ''}\n"
        for index, chip in enumerate(chips)
    ]
    pytester.makefile(".yaml", exporter="".join(groups))
    client = ["labgrid-client", "--coordinator", address]
    with contextlib.ExitStack() as servers:

        def serve(*command):
            servers.callback(servers.enter_context(subprocess.Popen(command)).kill)

        def ask(*question):
            return subprocess.run([*client, *question], capture_output=True, text=True)

        serve("labgrid-coordinator", "--listen", address)
        wait_until(lambda: ask("places").returncode == 0)
        serve(
            "labgrid-exporter",
            "-c",
            address,
            "-n",
            "rack",
            "--hostname",
            "127.0.0.1",
            "exporter.yaml",
        )
        for index in range(2):
            for step in (
                ["create"],
                ["add-match", f"rack/chip{index}/*"],
                ["set-tags", "board=stm32f405"],
            ):
                run(*client, "--place", f"place{index}", *step)
        wait_until(lambda: len(ask("resources").stdout.splitlines()) == 4)
        yield ["--kiln-board=stm32f405", f"--kiln-labgrid={address}"]
        wait_until(lambda: "place" not in ask("who").stdout and not ask("reservations").stdout)


@pytest.fixture(params=["by_map", "by_labgrid"])
def options(request):
    return request.getfixturevalue(request.param)


def test_two_jobs_share_two_boards(project, recorded, options, chips):
    project(TAKE_TURNS)
    for job in [start_job(*options, "-n2", JOB="first"), start_job(*options, JOB="second")]:
        printed = job.communicate()[0]
        assert re.search(r"= 4 passed in", printed), printed
    turns = sorted((port, float(start), float(end)) for port, start, end in recorded())
    assert {turn[0] for turn in turns} == {chip.port for chip in chips}
    assert not [(a, b) for a, b in itertools.pairwise(turns) if a[0] == b[0] and b[1] < a[2]]


@only_in_sweep
def test_a_killed_job_frees_its_board(pytester, project, recorded, options):
    project(HOLD)
    (pytester.path / "record").touch()
    jobs = [start_job(*options, HOLD="600") for _ in "ab"]
    try:
        wait_until(lambda: len(recorded()) == 2)
        result = pytester.runpytest_subprocess(*options, "--kiln-wait=0.5")
        result.assert_outcomes(errors=1)
        result.stdout.fnmatch_lines(["*(--kiln-wait)*"])
    finally:
        for job in jobs:
            os.killpg(job.pid, signal.SIGKILL)
            job.communicate()
    pytester.runpytest_subprocess(*options, "--kiln-wait=30").assert_outcomes(passed=1)


@only_in_sweep
def test_missing_boards_are_errors_and_the_others_go_on(pytester, project, options, chips):
    project(
        "@pytest.mark.parametrize('turn', range(3))\n"
        "def test_it(kiln, turn): kiln.deploy('digits.tflite')"
    )
    for chip in chips:
        chip.process.kill()
    result = pytester.runpytest_subprocess(*options, "--kiln-board=stm32f405", "--kiln-board=host")
    result.assert_outcomes(errors=3, passed=3)
    result.stdout.fnmatch_lines(
        ["After a reset*", "After a reset*", "*not tried, since*", "*never tested*"]
    )


def test_labgrid_without_such_a_place(pytester, project, by_labgrid):
    project(HOLD)
    result = pytester.runpytest_subprocess("--kiln-board=microbit", by_labgrid[1])
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*no place has the tag board=microbit*"])


def test_hardware_maps_are_checked(tmp_path):
    assert len(HardwareMap.load(ROOT / "examples/hil/rig.toml").boards) == 2
    (tmp_path / "alias").symlink_to(tmp_path / "tty")
    entries = [
        f'[[boards]]\nboard = "microbit"\nport = "{tmp_path / n}"\n' for n in ("tty", "alias")
    ]
    (tmp_path / "rig.toml").write_text("format = 1\n" + "".join(entries))
    with pytest.raises(BoardError, match="two boards share"):
        HardwareMap.load(tmp_path / "rig.toml")


def test_a_board_has_the_same_locks_however_it_is_named():
    attached = [UsbDevice("1366:1051", "001050012345", "J-Link", f"/dev/ttyACM{n}") for n in (0, 1)]
    names = [{}, {"port": "/dev/ttyACM1"}, {"probe": "1050012345"}, {"probe": "001050012345"}]
    locks = [Unit(board="nrf52840dk", **name).resources(attached, ["1366:*"]) for name in names]
    assert locks == [["/dev/ttyACM0", "/dev/ttyACM1", "1050012345"]] * 4
