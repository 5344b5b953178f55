import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import serial

import tensorkiln as tk
from tensorkiln import errors
from tests.support import DIGITS
from tests.support.onnx_models import onnx_model
from tests.support.relay import Relay

EMULATED = ["qemu-m0", "qemu-m3", "qemu-m4", "qemu-m55", "qemu-rv32"]
on_each = pytest.mark.parametrize("board", [*EMULATED, "host"], indirect=True)


@pytest.fixture
def device(board):
    with tk.connect(board.port, elf=board.elf) as device:
        yield device


def test_the_device_describes_itself(device):
    assert (device.info.model, device.info.board, device.info.protocol) == ("digits", "qemu-m4", 1)
    (image,), (scores,) = device.inputs, device.outputs
    assert (image.name, image.dtype, image.shape) == ("image", "int8", (1, 8, 8, 1))
    assert (scores.scale, scores.zero_point) == (1 / 256, -128)


def test_inputs_by_name_real_values_and_batches(device, known):
    x, y = known[0][:3], known[1][:3]
    np.testing.assert_array_equal(device.run(image=x[0]), y[0], strict=True)
    np.testing.assert_array_equal(device.run(x), y, strict=True)
    np.testing.assert_array_equal(device.run({"image": x[:, 0]}), y[:, 0], strict=True)
    real = (x[0] + 128.0) / 255
    np.testing.assert_array_equal(device.run(real, dequantize=True), (y[0] + 128.0) / 256)
    np.testing.assert_array_equal(device.run(x[0].tolist(), values="raw"), y[0])


def test_a_batch_shows_its_progress(device, known, capsys):
    device.run(known[0][:4])
    assert not capsys.readouterr().err, "standard error is no terminal here"
    device.run(known[0][:4], progress=True)
    assert "/4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("inputs", "phrase"),
    [
        ([np.zeros((1, 8, 9, 1), np.int8)], r"\(1, 8, 8, 1\), but got \(1, 8, 9, 1\)"),
        ([np.zeros((1, 8, 8, 1), np.uint8)], "raw|real"),
        ([np.full((1, 8, 8, 1), np.nan)], "NaN"),
        (["text"], "numbers"),
        ([], "takes 1 input"),
    ],
)
def test_wrong_inputs_are_refused_before_anything_is_sent(device, inputs, phrase):
    sent = device.traffic.sent
    with pytest.raises(errors.InputError, match=phrase):
        device.run(*inputs)
    assert device.traffic.sent == sent


def refused(device, phrase, *call):
    with pytest.raises(errors.CallError, match=phrase):
        device.call(*call)


def test_a_run_needs_fresh_inputs_and_outputs_need_a_run(device, known):
    refused(device, "not every input", "run")
    device.run(known[0][0])
    refused(device, "not every input", "run")
    device.call("write_input", 0, 0, bytes(63))
    refused(device, "no outputs", "read_output", 0, 0, 10)
    refused(device, "not every input", "run")
    for forget in (device.benchmark, device.reset):
        device.run(known[0][0])
        forget()
        refused(device, "no outputs", "read_output", 0, 0, 10)


def test_every_index_offset_and_length_is_checked(device, known):
    device.run(known[0][0])
    for call in [
        ("write_input", 1, 0, b"x"),
        ("write_input", 0, 1, b"x"),
        ("write_input", 0, 0, bytes(65)),
        ("write_input", 0, 2**32 - 1, b"xx"),
        ("read_output", 1, 0, 1),
        ("read_output", 0, 11, 1),
        ("read_output", 0, 0, 2**32 - 1),
        ("read_parameter", 999, 0, 1),
        ("describe", 2**31, 1),
    ]:
        refused(device, "out of range", *call)


def test_parameters_are_read_by_id(tmp_path):
    weights = np.random.default_rng(0).normal(size=(20, 30)).astype("<f4")
    graph = "(float[30] x) => (float[20,30] y) { y = Add(x, w) }"
    with tk.deploy(onnx_model(tmp_path / "m.onnx", graph, w=weights), "qemu-m4") as device:
        assert device.parameter(0) == weights.tobytes()


@pytest.mark.parametrize("board", EMULATED, indirect=True)
def test_timing_says_what_it_is(device, known):
    device.run(known[0][0])
    assert device.timing.source == "emulation"
    assert device.timing.seconds is None
    # Of the model's 2,368 multiply-adds, Helium does sixteen in an instruction, and SMLAD two.
    at_a_time = 16 if device.info.board == "qemu-m55" else 2
    assert 2368 / at_a_time < device.timing.instructions < 2368 * 12
    # So many runs span heartbeats and several calls, which must not count.
    assert device.benchmark(10000).instructions == pytest.approx(
        device.benchmark(1).instructions, rel=0.005
    )


@on_each
def test_the_stack_mark_follows_use(device):
    before, size = device.stack_usage()
    device.call("recurse", 4 if device.info.board != "host" else 1000)
    assert 0 < before < device.stack_usage()[0] < size


@on_each
def test_own_functions(device):
    data = bytes(range(256)) + b"\xff" * 192
    assert device.call("echo", -5, True, data, 0.5, 2**32 - 1) == (0.5, data, False, 2**32 - 1, -5)
    with pytest.raises(errors.CallError) as failure:
        device.call("fail", 256)
    assert failure.value.status == 256
    for call in [("nope",), ("fail",), ("fail", 1.5), ("echo", 0, 0, bytes(449), 0, 0)]:
        with pytest.raises(errors.InputError):
            device.call(*call)


@on_each
def test_printf_reaches_the_console(device):
    device.call("chatter", 300)
    assert device.console == [f"line {number} °C" for number in range(300)]


@pytest.mark.parametrize(
    ("board", "call", "cause", "function"),
    [
        ("qemu-m4", ["crash"], "undefined instruction", "crash"),
        ("qemu-m4", ["poke", 0xF0000000], "bus error", "poke"),
        ("qemu-m0", ["crash"], "hard fault", "crash"),
        ("qemu-m55", ["recurse", 99], "stack overflow", ""),
        ("qemu-rv32", ["poke", 0xF0000000], "bus error", "poke"),
        ("host", ["poke", 8], "Segmentation fault", "poke"),
        ("host", ["recurse", 10**9], "Segmentation fault", "recurse"),
    ],
    indirect=["board"],
)
def test_a_crash_is_reported_and_survived(device, known, call, cause, function):
    for _ in range(2):
        with pytest.raises(errors.CpuFaultError, match=cause) as fault:
            device.call(*call)
        assert (fault.value.function or "").startswith(function)
        np.testing.assert_array_equal(device.run(known[0][0]), known[1][0])


@on_each
def test_after_ctrl_c_in_a_long_call_the_next_connection_works(board, known):
    with tk.connect(board.port) as device:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # off in a background job
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            device.benchmark(2**31)
    with tk.connect(board.port) as device:
        np.testing.assert_array_equal(device.run(known[0][0]), known[1][0])


@on_each
def test_a_call_can_have_a_time_limit(device):
    with pytest.raises(errors.StillBusyError):
        device.call("dawdle", 10**7, timeout=0.3)


def test_no_such_port():
    with pytest.raises(errors.PortNotFoundError, match=r"(?s)no port /dev/ttyNONE.*exist"):
        tk.connect("/dev/ttyNONE")
    with tk.deploy(DIGITS, "host") as device:
        port = device.port
    with pytest.raises(errors.PortNotFoundError, match="nothing is listening"):
        tk.connect(port)


def test_a_busy_port(board):
    with Relay(board.port, "pty") as relay, serial.Serial(relay.port, exclusive=True):  # noqa: SIM117
        with pytest.raises(errors.PortBusyError):
            tk.connect(relay.port)


def test_a_forbidden_port():
    master, slave = os.openpty()
    port, user = Path(os.ttyname(slave)), os.geteuid()
    port.chmod(0)
    connect = tk.connect
    os.seteuid(user or 65534)  # root is permitted everything
    try:
        with pytest.raises(errors.PortDeniedError, match="dialout"):
            connect(str(port))
    finally:
        os.seteuid(user)
        os.close(master)
        os.close(slave)
