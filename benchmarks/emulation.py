"""Boots an MLPerf Tiny image in Unicorn and asks it for one inference.

As a program, it is the emulator that `tensorkiln.meter.tally` talks to.
"""

import ctypes
import re
import sys
from collections.abc import Callable
from pathlib import Path

import unicorn
from stm32 import CHIPS, FLASH, Chip, Peripherals
from submissions import read_flash
from unicorn import arm_const as arm

from tensorkiln.errors import BuildError
from tensorkiln.meter.tally import SOURCE
from tensorkiln.support.tools import run_tool

MODELS = {
    "cortex-m4": arm.UC_CPU_ARM_CORTEX_M4,
    "cortex-m7": arm.UC_CPU_ARM_CORTEX_M7,
    "cortex-m33": arm.UC_CPU_ARM_CORTEX_M33,
}
PERIPHERALS = range(0x4000_0000, 0x6000_0000), range(0xE000_0000, 0xE010_0000)
HANDLER_RETURN = FLASH.stop - 2  # any address that can be fetched and holds no code
EXCEPTION_FRAME_BYTES = 104
# Ticks come far more often than on the chip, so that delays in the start-up code pass quickly.
BLOCKS_IN_A_TICK, TICKS_TO_START = 200, 20_000
BLOCKS_IN_AN_INFERENCE = 100_000_000

COMMAND = b"infer 1 0%"
STARTED = re.compile(rb"m-infer-start.*m-lap-us[^\n]*\n", re.DOTALL)


class EmulationError(Exception):
    pass


def build_hooks(folder: Path) -> Path:
    package, library = Path(unicorn.__file__).parent, folder / "hooks.so"
    (engine,) = [path for path in package.glob("lib/libunicorn*") if path.suffix != ".a"]
    sources = Path(__file__).with_suffix(".c"), SOURCE
    flags = "-O2", "-shared", "-fPIC", f"-I{SOURCE.parent}", f"-I{package / 'include'}"
    run_tool(["cc", *flags, *sources, engine, "-o", library], BuildError)
    return library


class Board:
    """Unicorn has no interrupt controller, so this calls the handlers, one at a time."""

    def __init__(self, chip: Chip, image: Path, hooks: Path) -> None:
        self.peripherals = Peripherals(chip, self._on_byte_sent)
        self._sent = bytearray()
        self._is_inferring = self._is_done = False
        self._on_start: Callable[[], None] = self._finish
        self._ticks = 0

        # With UC_MODE_MCLASS the core would be a Cortex-M33, whatever the model.
        self._core = core = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
        core.ctl_set_cpu_model(MODELS[chip.cpu])
        for memory in FLASH, *chip.rams:
            core.mem_map(memory.start, len(memory))
        for bus in PERIPHERALS:
            core.mmio_map(bus.start, len(bus), self._read, bus.start, self._write, bus.start)
        flash = read_flash(image)
        if len(flash) > len(FLASH):
            raise EmulationError("it is larger than the flash")
        core.mem_write(FLASH.start, flash)

        self._hooks = ctypes.CDLL(str(hooks))
        self._blocks_left = ctypes.c_uint64.in_dll(self._hooks, "blocks_left")
        if error := self._hooks.add_hooks(core._uch):
            raise unicorn.UcError(error)

    def memory(self, address: int, size: int) -> bytes:
        return bytes(self._core.mem_read(address, size))

    def boot(self) -> None:
        """Runs until the inference is about to start."""
        self._core.reg_write(arm.UC_ARM_REG_SP, self._vector(0))
        self._core.reg_write(arm.UC_ARM_REG_PC, self._vector(1))
        try:
            while not self._is_done:
                self._run_for_a_tick()
                for exception in self.peripherals.pending_exceptions():
                    self._take(exception)
        except unicorn.UcError as error:
            raise EmulationError(f"{error} near {self._pc:#x}") from None

    def meter(self) -> None:
        """Boots, and then reports the inference to the tally."""
        is_metering = ctypes.c_bool.in_dll(self._hooks, "is_metering")

        def start() -> None:
            self._blocks_left.value = BLOCKS_IN_AN_INFERENCE
            self._is_inferring = is_metering.value = True
            self._hooks.tally_open(1)

        self._on_start = start
        self._hooks.tally_start()
        self.boot()
        self._hooks.tally_open(0)
        self._hooks.tally_block(0, 0)  # an account opens with the next block

    @property
    def _pc(self) -> int:
        return int(self._core.reg_read(arm.UC_ARM_REG_PC))

    def _vector(self, number: int) -> int:
        return int.from_bytes(self.memory(self.peripherals.vector_table + 4 * number, 4), "little")

    def _run_for_a_tick(self) -> None:
        self._ticks += 1
        if self._is_inferring:
            raise EmulationError("the inference does not end")
        if self._ticks > TICKS_TO_START:
            raise EmulationError(f"it starts no inference, and loops near {self._pc:#x}")
        self._blocks_left.value = BLOCKS_IN_A_TICK
        self._core.emu_start(self._pc | 1, HANDLER_RETURN)

    def _take(self, exception: int) -> None:
        if self._is_done:
            return
        core, interrupted = self._core, self._core.context_save()
        stack = core.reg_read(arm.UC_ARM_REG_SP) - EXCEPTION_FRAME_BYTES
        core.reg_write(arm.UC_ARM_REG_SP, stack & ~7)
        core.reg_write(arm.UC_ARM_REG_LR, HANDLER_RETURN | 1)
        core.reg_write(arm.UC_ARM_REG_XPSR, 1 << 24)  # Thumb, and in no IT block
        core.reg_write(arm.UC_ARM_REG_PC, self._vector(exception))
        while self._pc != HANDLER_RETURN and not self._is_done:
            self._run_for_a_tick()
        core.context_restore(interrupted)

    def _on_byte_sent(self, byte: int) -> None:
        if self._is_inferring:
            self._finish()
        if self._is_done:
            return
        self._sent.append(byte)
        if self._sent.endswith(b"m-ready") and self._sent.count(b"m-ready") == 1:
            self.peripherals.received += COMMAND
        elif byte == ord("\n") and STARTED.search(self._sent):
            self._on_start()

    def _finish(self) -> None:
        self._is_done = True
        self._blocks_left.value = 0

    def _read(self, core: unicorn.Uc, offset: int, size: int, base: int) -> int:
        return self.peripherals.read(base + offset, size)

    def _write(self, core: unicorn.Uc, offset: int, size: int, value: int, base: int) -> None:
        self.peripherals.write(base + offset, size, value)


if __name__ == "__main__":
    chip, image, hooks = sys.argv[1:]
    try:
        Board(CHIPS[chip], Path(image), Path(hooks)).meter()
    except EmulationError as error:
        sys.exit(str(error))
