"""Has the meter price the inference of a published image."""

import sys
from dataclasses import replace
from pathlib import Path

import capstone
import emulation
from emulation import Board, EmulationError
from stm32 import FLASH, Chip, Settings
from submissions import Image

from tensorkiln.cpus import CPUS
from tensorkiln.hardware import Hardware
from tensorkiln.machine.instructions import Instruction, Kind, parse
from tensorkiln.machine.memories import Region
from tensorkiln.meter.tally import Tally

IT_BLOCK_BYTES = 2 + 4 * 4


class Code(dict[int, Instruction]):
    """Disassembles on demand, since a raw image does not say which of its bytes are code."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._thumb = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB)

    def __missing__(self, address: int) -> Instruction:
        """An IT is read with the instructions after it, since it holds their conditions."""
        lines = list(self._thumb.disasm_lite(self._board.memory(address, IT_BLOCK_BYTES), address))
        if not lines:
            raise EmulationError(f"Capstone cannot read the instruction at {address:#x}")
        _, size, mnemonic, _ = lines[0]
        count = len(mnemonic) if parse(mnemonic, size).kind is Kind.IT else 1
        for start, size, mnemonic, operands in lines[:count]:
            self[start] = parse(f"{mnemonic} {operands}", size)
        return self[address]


def price(image: Image, hooks: Path) -> tuple[Settings, int]:
    """The tally needs the settings before it starts, so the image boots once here to give them."""
    chip, board = image.chip, Board(image.chip, image.path, hooks)
    board.boot()
    settings = chip.settings(board.peripherals.registers)._replace(single_bank=image.single_bank)
    hardware = hardware_with(chip, settings)
    regions = [Region.flash(FLASH.start, FLASH.stop, hardware)]
    regions += [Region(ram.start, ram.stop, wait, wait) for ram, wait in chip.slow_rams.items()]
    tally = Tally(CPUS[chip.cpu].pipeline, hardware, regions, Code(board).__getitem__)
    (bill,) = tally.run([sys.executable, emulation.__file__, chip.name, image.path, hooks], Path())
    return settings, int(bill.sum())


def hardware_with(chip: Chip, settings: Settings) -> Hardware:
    """The core's default hardware is this chip at its usual settings."""
    usual = CPUS[chip.cpu].hardware
    return replace(
        usual,
        flash_wait_states=usual.flash_wait_states + settings.latency - chip.usual_latency,
        prefetch=settings.prefetch,
        cache_line_bytes=usual.cache_line_bytes * (2 if settings.single_bank else 1),
        cache_bytes=usual.cache_bytes if settings.code_cache else 0,
        cache_ways=1 if settings.direct_mapped else usual.cache_ways,
        data_cache_bytes=usual.data_cache_bytes if settings.data_cache else 0,
    )
