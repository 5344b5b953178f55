import re
import socket
import subprocess
import threading

import pytest

import tensorkiln as tk
from tensorkiln.flash.runners import Job, program
from tests.flash.jtag_core import JtagCore
from tests.support import DIGITS


@pytest.mark.parametrize("on_detach", ["", "resume"], ids=["stock", "as in Zephyr's scripts"])
def test_a_board_behind_openocd_is_left_running(on_detach):
    core, project = JtagCore(), tk.build(DIGITS, "microbit")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=core.serve, args=[listener], daemon=True).start()
        script = f"""
            adapter driver remote_bitbang
            remote_bitbang host 127.0.0.1
            remote_bitbang port {listener.getsockname()[1]}
            jtag newtap chip cpu -irlen 4
            dap create chip.dap -chain-position chip.cpu
            target create chip.cpu cortex_m -dap chip.dap
            chip.cpu configure -event gdb-detach {{{on_detach}}}
            gdb_port 0; tcl_port disabled; telnet_port disabled"""
        with subprocess.Popen(["openocd", "-c", script], stderr=subprocess.PIPE, text=True) as ocd:
            try:
                ports = (re.search(r"port (\d+) for gdb", line) for line in ocd.stderr)
                program(Job(project, "gdb", f"127.0.0.1:{next(filter(None, ports))[1]}", 60))
                is_halted = core.is_halted
            finally:
                ocd.kill()
    assert core.words[4].to_bytes(4, "little") == project.image("bin").read_bytes()[4:8]
    assert not is_halted
