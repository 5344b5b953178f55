"""GDB finds the callers of a routine in assembly, and their registers, wherever it stops."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.meter.rig import RIGS, Image
from tests.support import STRICT
from tests.support.harness import clang, codes
from tests.support.networks import Network
from tests.support.optional import with_sweep

CORE = ["sp", *(f"r{n}" for n in range(4, 12))]
WITH_FPU = [*CORE, *(f"d{n}" for n in range(8, 16))]
# The registers that a caller keeps, and a part of the hardest prologue.
FRAMES = {
    "cortex-m0plus": (CORE, "mov r4, r8"),
    "cortex-m4": (WITH_FPU, "vpush"),
    "cortex-m55": (WITH_FPU, "vpush"),
    "rv32imc": (["sp", "fp", *(f"s{n}" for n in range(1, 12))], "sw s1,"),
}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Wide enough for its routines to use every register."""
    n = Network(1, 4, 4, 8)
    x = n.conv(n.input, 32, 3)
    real = n.model.operator("DEQUANTIZE", [x], n.model.tensor(n.model.shape(x), np.float32))
    weights = n.model.constant(n.random.normal(size=(32, 32)).astype(np.float32))
    product = n.model.tensor((16, 32), np.float32)
    n.model.operator("FULLY_CONNECTED", [real, weights, -1], product, "FullyConnectedOptions")
    return n.model.save(tmp_path_factory.mktemp("network") / "m.tflite", product)


@pytest.mark.parametrize("level", with_sweep(["-O2"], ["-O0"]))
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("cpu", FRAMES)
def test_a_backtrace_reaches_run(network, tmp_path, cpu, compiler, level):
    rig, (kept, prologue) = RIGS[cpu], FRAMES[cpu]
    bundle = tk.compile(network, cpu, name="m", hardware={"flash_wait_states": 0})
    source = bundle.sources[0].read_text()
    assert prologue in source
    routines = re.findall(r"^M_ASSEMBLY void (\w+)", source, re.M)
    command = rig.compiler if compiler == "gcc" else clang(cpu)
    image = Image(tmp_path, bundle, rig, 1, [level, "-g"], [*command, *STRICT])
    inputs = [each[:1] for each in codes(bundle.inputs)]
    qemu = image.command(inputs, "-semihosting-config", "target=native", "-S", "-gdb", "stdio")
    log = image.tool(
        *("gdb-multiarch", "-batch", "-nx", image.elf),
        *("-x", Path(__file__).with_name("walk_routines.py")),
        *("-ex", f"target remote | exec {shlex.join(qemu)}"),
        *("-ex", f"python walk({routines}, {kept})"),
    )
    stops = [json.loads(each) for each in re.findall(r"^STOP (.*)", log, re.M)]
    for routine in routines:
        own = [stop[1:] for stop in stops if stop[0] == routine]
        assert len(own) > 16, log
        (_, callers, registers), *later = own  # at the entry, where nothing has changed yet
        assert callers[-1] == "m_run"
        for address, *found in later:
            assert found == [callers, registers], f"{routine} at {address:#x}"
