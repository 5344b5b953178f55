import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

import tensorkiln as tk
from tests.support import DIGITS, KILN
from tests.support.qemu import listening_addresses


def children(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("board", ["qemu-m4", "host"])
def test_flash_holds_a_board_and_leaves_no_process(board, ending):
    command = [*KILN, "flash", DIGITS, "--board", board, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as flash:
        try:
            port = json.loads(flash.stdout.readline())["port"]
            with tk.connect(port) as device:
                assert device.info.board == board
            started = children(flash.pid)
            assert listening_addresses(started) == {"127.0.0.1"}
        finally:
            flash.send_signal(ending)
        assert flash.wait() == (-9 if ending == signal.SIGKILL else 0)
    deadline = time.monotonic() + 20
    while any(map(is_running, started)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert started
    assert not any(map(is_running, started))
