"""Prices one inference with the QEMU plugin."""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.bundle import Bundle
from tensorkiln.errors import BuildError, DeviceError
from tensorkiln.meter.prices import COUNTED, TIMINGS, disassembled
from tensorkiln.meter.rig import RIGS, Image, Rig
from tensorkiln.samples import seeded_inputs
from tensorkiln.support import resources
from tensorkiln.support.cache import cached, digest
from tensorkiln.support.tools import find_tool, locate, run_tool
from tensorkiln.tensors import Array

# It costs nothing, and tells the plugin where a layer begins.
_LABEL = '__asm__ volatile("kiln_layer_" #n "_%=:" : : : "memory")'


@dataclass(frozen=True)
class Measurement:
    unit: str  # of `cycles` and `layers`
    cycles: int
    layers: list[int]  # in the manifest's order
    ram: int  # the arena, static data and the stack's high-water mark
    stack: int
    flash: int
    outputs: list[Array]


def measure(
    bundle: Bundle, cpu: str | None = None, inputs: Sequence[Array] = (), rig: Rig | None = None
) -> Measurement:
    """The first inference on `inputs`, which have a leading axis of samples, or on seeded ones."""
    cpu = cpu or bundle.manifest["cpu"]
    inputs, timing = inputs or seeded_inputs(bundle.inputs, 1), TIMINGS.get(cpu, COUNTED)
    hook = f"-D{bundle.name.upper()}_LAYER_HOOK(n)={_LABEL}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        image = Image(
            folder, bundle, rig or RIGS[cpu], len(inputs[0]) if inputs else 1, ["-O2", hook]
        )
        listing = image.tool(f"{image.rig.toolchain}objdump", "-d", "--no-show-raw-insn", image.elf)
        opens = _accounts(image)
        (folder / "prices").write_text(
            "".join(
                f"{this.address:x} {timing.price(this, previous)} {opens.get(this.address, -1)}\n"
                for previous, this in itertools.pairwise(
                    sorted(disassembled(listing), key=lambda each: each.address)
                )
            )
        )
        outputs, stack = image.run(inputs, "-plugin", _settings(image.rig.qemu[0], timing.jump))
        first_run = (folder / "bill").read_text().splitlines()[0]
        flash, static = image.sizes()
    entry, *layers = map(int, first_run.split()[1::2])
    if layers:  # the last account is for the return
        entry += layers.pop()
    ram = bundle.arena_bytes + static + stack
    return Measurement(timing.unit, entry + sum(layers), layers, ram, stack, flash, outputs)


def obstacle(rig: Rig) -> str | None:
    """Why the plugin cannot be used, if it cannot."""
    qemu = find_tool(rig.qemu[0])
    if not locate("cc"):
        return "there is no `cc` to build the cycle meter with"
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "prices").touch()
        command = [qemu, "-machine", "none", "-display", "none", "-monitor", "stdio"]
        loading = subprocess.run(
            [*command, "-plugin", _settings(qemu, 0)],
            cwd=scratch,
            input=b"quit\n",
            capture_output=True,
        )
    return f"this {rig.qemu[0]} cannot load plugins" if loading.returncode else None


def _settings(qemu: str, jump: int) -> str:
    return f"{str(_plugin(qemu)).replace(',', ',,')},prices=prices,bill=bill,jump={jump}"


def _accounts(image: Image) -> dict[int, int]:
    """By address: 0 after the run, 1 at its start, and the following ones for its layers."""
    accounts = {}
    for line in image.tool(f"{image.rig.toolchain}nm", "--defined-only", image.elf).splitlines():
        address, _, name = line.split(maxsplit=2)
        if layer := re.fullmatch(r"kiln_layer_(\d+)_\d+", name):
            accounts[int(address, 16)] = 2 + int(layer[1])
        elif name in (ends := ["kiln_meter_end", f"{image.bundle.name}_run"]):
            accounts.setdefault(int(address, 16) & ~1, ends.index(name))
    return accounts


def plugin_interface(banner: str) -> int:
    """The version that this QEMU accepts. Both 9.0 and 11.1 refuse all that came before them."""
    found = re.search(r"version (\d+)\.(\d+)", banner)
    release = tuple(map(int, found.groups())) if found else ()
    return 7 if release >= (11, 1) else 2 if release >= (9, 0) else 1


def _plugin(qemu: str) -> Path:
    source = resources.FIRMWARE / "meter/plugin.c"
    interface = plugin_interface(run_tool([qemu, "--version"], DeviceError))

    def make(folder: Path) -> None:
        flags = ["-O2", "-shared", "-fPIC", f"-DINTERFACE_VERSION={interface}"]
        run_tool(["cc", *flags, source, "-o", folder / "meter.so"], BuildError)

    return cached("meter", digest(source.read_bytes(), interface), make) / "meter.so"
