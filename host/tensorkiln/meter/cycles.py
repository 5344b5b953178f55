"""Prices one inference with the QEMU plugin."""

import functools
import itertools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tensorkiln.bundle import Bundle
from tensorkiln.cpus import Cpu, find_cpu
from tensorkiln.errors import BuildError, DeviceError
from tensorkiln.hardware import Hardware
from tensorkiln.meter.prices import Timing, disassembled, is_pipelined_load, timing_of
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
    unit: str  # of `cycles` and the lists
    cycles: int
    layers: list[int]  # in the manifest's order, with their waiting
    ram: int  # the arena, static data and the stack's high-water mark
    stack: int
    flash: int
    outputs: list[Array]
    code_waits: list[int] = field(default_factory=list)  # each layer's, for code in flash
    data_waits: list[int] = field(default_factory=list)  # and for constants

    @property
    def waiting(self) -> list[int]:
        return [code + data for code, data in zip(self.code_waits, self.data_waits, strict=True)]

    @property
    def work(self) -> list[int]:
        return [whole - wait for whole, wait in zip(self.layers, self.waiting, strict=True)]


def measure(
    bundle: Bundle,
    cpu: str | None = None,
    inputs: Sequence[Array] = (),
    rig: Rig | None = None,
    hardware: Hardware | None = None,
) -> Measurement:
    """The first inference on `inputs`, which have a leading axis of samples, or on seeded ones.

    The core and its `hardware` are by default those that the bundle was compiled for. Memory with
    no wait states counts as ideal, as in Arm's timings: no access is slower for its address.
    """
    core = find_cpu(cpu or bundle.manifest["cpu"])
    inputs, timing = inputs or seeded_inputs(bundle.inputs, 1), timing_of(core)
    hook = f"-D{bundle.name.upper()}_LAYER_HOOK(n)={_LABEL}"
    with tempfile.TemporaryDirectory() as scratch:
        folder, samples = Path(scratch), len(inputs[0]) if inputs else 1
        image = Image(folder, bundle, rig or RIGS[core.name], samples, ["-O2", hook])
        (first_run, *_), outputs, stack = billed(image, inputs, core, hardware)
        flash, static = image.sizes()
    accounts = np.array(first_run.split(), np.int64).reshape(-1, 3)
    layers = accounts[1:-1]  # the first account is for the entry, and the last for the return
    return Measurement(
        timing.unit,
        int(accounts.sum()),
        layers.sum(axis=1).tolist(),
        bundle.arena_bytes + static + stack,
        stack,
        flash,
        outputs,
        code_waits=layers[:, 1].tolist(),
        data_waits=layers[:, 2].tolist(),
    )


def billed(
    image: Image, inputs: Sequence[Array], core: Cpu | None = None, hardware: Hardware | None = None
) -> tuple[list[str], list[Array], int]:
    """Runs an image under the plugin: the lines of its bill, the outputs and the stack taken."""
    core = core or find_cpu(image.bundle.manifest["cpu"])
    hardware, timing = hardware or _compiled_for(image.bundle, core), timing_of(core)
    is_ideal = not (hardware.flash_wait_states and timing.counts_cycles)
    (image.folder / "prices").write_text(_price_list(image, timing, is_ideal))
    memory = {} if is_ideal else _memory(image, hardware)
    settings = _settings(image.rig.qemu[0], timing.jump, **memory)
    outputs, stack = image.run(inputs, "-plugin", settings)
    return (image.folder / "bill").read_text().splitlines(), outputs, stack


def _compiled_for(bundle: Bundle, cpu: Cpu) -> Hardware:
    return cpu.hardware.without_wait_states().overridden(bundle.manifest.get("hardware"))


def _price_list(image: Image, timing: Timing, is_ideal: bool) -> str:
    listing = image.tool(f"{image.rig.toolchain}objdump", "-d", "--no-show-raw-insn", image.elf)
    code, opens = sorted(disassembled(listing), key=lambda each: each.address), _accounts(image)
    lines = []
    for previous, this in itertools.pairwise(code):
        price = timing.price(this, previous)
        overlaps = timing.pipelines_loads and not is_ideal and is_pipelined_load(this, previous)
        if overlaps and this.moved_base and this.moved_base == previous.moved_base:
            price, overlaps = price + 1, False  # its address is not ready in time
        lines.append(f"{this.address:x} {price} {opens.get(this.address, -1)} {overlaps:d}\n")
    return "".join(lines)


def _memory(image: Image, hardware: Hardware) -> dict[str, int]:
    """The plugin's settings for flash, where the image's code and constants would be."""
    line, data_cache = hardware.cache_line_bytes, hardware.data_cache_bytes
    start, end = image.read_only_range()
    return {
        "flash_start": start,
        "flash_end": end,
        "wait_states": hardware.flash_wait_states,
        "line_bytes": line,
        "code_lines": hardware.cache_bytes // line,
        "data_lines": -1 if data_cache is None else data_cache // line,
        "prefetch": int(hardware.prefetch),
    }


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


def _settings(qemu: str, jump: int, **memory: int) -> str:
    settings = {"prices": "prices", "bill": "bill", "jump": jump, **memory}
    plugin = str(_plugin(qemu)).replace(",", ",,")
    return ",".join([plugin, *(f"{name}={value}" for name, value in settings.items())])


def _accounts(image: Image) -> dict[int, int]:
    """By address: 0 after the run, 1 at its start, and the following ones for its layers."""
    accounts, ends = {}, ["kiln_meter_end", f"{image.bundle.name}_run"]
    if image.in_steps:
        ends = ["kiln_meter_step_end", f"{image.bundle.name}_step"]
    for line in image.tool(f"{image.rig.toolchain}nm", "--defined-only", image.elf).splitlines():
        address, _, name = line.split(maxsplit=2)
        if layer := re.fullmatch(r"kiln_layer_(\d+)_\d+", name):
            accounts[int(address, 16)] = 2 + int(layer[1])
        elif name in ends:
            accounts.setdefault(int(address, 16) & ~1, ends.index(name))
    return accounts


def plugin_interface(banner: str) -> int:
    """The version that this QEMU accepts. Both 9.0 and 11.1 refuse all that came before them."""
    found = re.search(r"version (\d+)\.(\d+)", banner)
    release = tuple(map(int, found.groups())) if found else ()
    return 7 if release >= (11, 1) else 2 if release >= (9, 0) else 1


@functools.cache
def _interface(qemu: str) -> int:
    return plugin_interface(run_tool([qemu, "--version"], DeviceError))


def _plugin(qemu: str) -> Path:
    sources = [resources.FIRMWARE / "meter" / name for name in ("plugin.c", "flash.h")]
    interface = _interface(find_tool(qemu))

    def make(folder: Path) -> None:
        flags = ["-O2", "-shared", "-fPIC", f"-DINTERFACE_VERSION={interface}"]
        run_tool(["cc", *flags, sources[0], "-o", folder / "meter.so"], BuildError)

    return cached("meter", digest(*map(Path.read_bytes, sources), interface), make) / "meter.so"
