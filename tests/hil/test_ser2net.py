import contextlib
import socket
import subprocess
import time

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.flash.emulator import Emulator
from tensorkiln.hil.labgrid_holder import serial_url
from tensorkiln.support.tools import locate
from tests.support import DIGITS
from tests.support.relay import Relay


@pytest.mark.skipif(not locate("ser2net"), reason="needs ser2net")
def test_a_port_served_as_labgrids_exporter_serves_it():
    project = tk.build(DIGITS, "host")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        board = stack.enter_context(Emulator(project.board, project.elf))
        line = stack.enter_context(Relay(board.port, "pty"))
        settings = [
            f"connection: &con01#  accepter: telnet(rfc2217,mode=server),tcp,127.0.0.1,{port}",
            f"  connector: serialdev(nouucplock=true),{line.port},115200n81,local",
        ]
        command = [locate("ser2net"), "-d", "-n", "-Y", settings[0], "-Y", settings[1]]
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        for _ in range(100):
            with contextlib.suppress(tk.errors.PortNotFoundError):
                url = serial_url({"host": "127.0.0.1", "port": port})
                device = stack.enter_context(tk.connect(url))
                break
            time.sleep(0.1)
        assert device.run(np.load(DIGITS.with_name("seven.npy"))).argmax() == 7
