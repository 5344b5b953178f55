"""These need a Zephyr tree with the HALs of Nordic, ST and Raspberry Pi, and west."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import errors
from tensorkiln.boards import find_board
from tensorkiln.flash.runners import west_flags
from tensorkiln.project.workspace import Toolchain, Workspace
from tensorkiln.project.zephyr import build_folder
from tensorkiln.samples import seeded_inputs
from tests.support import DIGITS, ROOT, TEST_CALLS, assert_refused, kiln, shared
from tests.support.optional import needs_zephyr
from tests.support.tflite_models import reference

KWS = "models/mlperf-tiny/kws_int8.tflite"


def test_without_zephyr_the_error_says_how_to_get_it(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "ZEPHYR_BASE"}
    done = kiln("flash", DIGITS, "--board", "nrf52840dk", env=environment, cwd=tmp_path)
    assert_refused(done, "ZEPHYR_BASE")


def test_a_renamed_board_goes_by_its_name_in_each_release():
    zephyr = find_board("qemu-m55").zephyr
    assert zephyr.board_in((3, 7, 1)) == "mps3/an547"
    assert zephyr.board_in((4, 0, 0)) == "mps3/corstone300/an547"


@needs_zephyr
@pytest.mark.parametrize("board", ["qemu-m3", "qemu-m4", "qemu-m55", "qemu-rv32"])
def test_keywords_are_bit_exact_under_zephyr(board):
    with tk.deploy(shared(KWS), board, zephyr=True, functions=[TEST_CALLS]) as device:
        inputs = seeded_inputs(device.inputs, 6)
        np.testing.assert_array_equal(device.run(*inputs), reference(shared(KWS), inputs)[0])
        timing = device.timing
        device.call("dawdle", 1000)
        device.call("chatter", 2)
        assert device.console[-1] == "line 1 °C"
        with pytest.raises(errors.CpuFaultError, match=r"in crash\(\)"):
            device.call("crash")
        assert device.call("count") == 1001
    with tk.deploy(shared(KWS), board) as bare:
        assert timing.instructions == pytest.approx(bare.benchmark(1).instructions, rel=0.15)


@needs_zephyr
@pytest.mark.parametrize("board", ["qemu-m4", "qemu-rv32"])
def test_a_float_model_gets_its_library_and_enough_stack(board):
    path = shared("models/converted/transformer_float.onnx")
    project = tk.build(path, board, zephyr=True)
    with tk.deploy(project) as device:
        inputs = seeded_inputs(device.inputs, 2)
        np.testing.assert_allclose(device.run(*inputs), reference(path, inputs)[0], atol=1e-5)
        used, size = device.stack_usage()
    assert used < 0.75 * size


@needs_zephyr
@pytest.mark.parametrize("board", ["nrf52840dk", "nucleo_l4r5zi", "nucleo_f746zg", "rpi_pico"])
def test_real_boards_link_and_their_runners_take_our_flags(board, tmp_path):
    project = tk.build(shared(KWS), board, output=tmp_path)
    assert project.bundle.parameter_bytes < project.usage.flash < project.usage.flash_limit
    assert project.bundle.arena_bytes < project.usage.ram < project.usage.ram_limit
    limits = project.usage.flash_limit, project.usage.ram_limit
    assert limits == (project.board.flash.bytes, project.board.ram.bytes)
    assert all(project.image(kind).stat().st_size for kind in ("hex", "bin"))

    # Real west, with no probe: it may fail in the runner or its tool, but not over the arguments.
    listing = (build_folder(project) / "zephyr/runners.yaml").read_text().partition("\n\n")[0]
    runners = [line[2:] for line in listing.splitlines() if line.startswith("- ")]
    assert "openocd" in runners
    for runner in set(runners) - {"blackmagicprobe"}:
        with pytest.raises((errors.FlashError, errors.MissingToolError)) as failure:
            tk.deploy(project, runner=runner, probe="12345", flash_timeout=60)
        complaints = "unknown argument|unrecognized|doesn't support|did not finish|invalid command"
        assert not any(word in str(failure.value) for word in complaints.split("|")), runner
    assert west_flags("openocd", "12345") == ["--cmd-pre-init", 'adapter serial "12345"']


@needs_zephyr
def test_any_board_by_its_zephyr_name():
    project = tk.build(shared("models/public/hello_world_float.tflite"), "nucleo_f401re")
    assert project.bundle.manifest["cpu"] == "cortex-m4"
    assert (project.usage.flash_limit, project.usage.ram_limit) == (512 * 1024, 96 * 1024)
    assert "CONFIG_FPU=y" in (project.path / "build/zephyr/.config").read_text()
    with pytest.raises(errors.BoardError, match="west boards"):
        tk.build(DIGITS, "no_such_board")


@needs_zephyr
def test_usb_and_a_model_that_does_not_fit():
    project = tk.build(DIGITS, "nrf52840dk", usb=True)
    assert "_CDC_ACM" in (project.path / "build/zephyr/.config").read_text()
    with pytest.raises(errors.DoesNotFitError, match="peak at layer"):
        tk.build(shared("models/public/micro_kws_m_fp32.onnx"), "nucleo_l432kc")


@needs_zephyr
def test_the_example_application(tmp_path):
    toolchain = Toolchain.find(is_riscv=False)
    arguments = ["build", "-b", "mps2/an385", "-d", tmp_path, ROOT / "examples/zephyr_app"]
    log = Workspace.find().west(arguments, errors.BuildError, toolchain.environment)
    assert "for cortex-m3" in log
    qemu = [shutil.which("qemu-system-arm"), "-machine", "mps2-an385", "-display", "none"]
    command = [*qemu, "-serial", "stdio", "-kernel", tmp_path / "zephyr/zephyr.elf"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as board:
        lines = [board.stdout.readline() for _ in "ab"]
        board.kill()
    assert lines[1].strip() == b"That is a 1."


@needs_zephyr
def test_the_stack_is_bounded_and_layers_are_timed():
    project = tk.build(DIGITS, "qemu-m4", zephyr=True, profiled=True)
    with tk.deploy(project) as device:
        device.call("profile_start")
        device.run(np.load(DIGITS.with_name("seven.npy")))
        assert device.call("profile_read", 0)[0] > device.call("profile_read", 1)[0] > 0
        used, size = device.stack_usage()
    assert 0 < project.usage.model_stack < used < size <= project.usage.stack
