"""What a piece of code costs on a machine, in a form that adds up over sequences and loops."""

from dataclasses import dataclass
from typing import Self

from tensorkiln.hardware import Hardware
from tensorkiln.machine.memories import code_waits, constant_waits, read_waits


@dataclass(frozen=True)
class Cost:
    work: float = 0  # the pipeline's cycles
    waits: float = 0  # for flash
    code_bytes: float = 0
    straight: float = 0  # the work of one way through the code, with one turn of each loop
    flash_reads: float = 0  # bytes of constants, whose waits are not yet counted

    @property
    def cycles(self) -> float:
        return self.work + self.waits

    def __add__(self, other: Self) -> "Cost":
        return Cost(
            self.work + other.work,
            self.waits + other.waits,
            self.code_bytes + other.code_bytes,
            self.straight + other.straight,
            self.flash_reads + other.flash_reads,
        )

    def __mul__(self, share: float) -> "Cost":
        """For so many copies of the code, or for a branch that is taken so often."""
        return Cost(*(share * value for value in vars(self).values()))

    def shortened(self, share: float) -> "Cost":
        """The same code, when its loops make this share of their turns."""
        work, waits, reads = (share * each for each in (self.work, self.waits, self.flash_reads))
        return Cost(work, waits, self.code_bytes, self.straight, reads)

    def repeated(self, turns: float, hardware: Hardware) -> "Cost":
        """As a loop. Fetching the code for its first turn is left to what surrounds it."""
        fetching = max(turns - 1, 0) * code_waits(hardware, self.code_bytes, self.straight)
        return self.shortened(turns) + Cost(waits=fetching)

    def with_constants(self, nbytes: float, hardware: Hardware) -> "Cost":
        """With the waits for its reads, which go over so many bytes again and again."""
        nbytes = min(nbytes, self.flash_reads)
        waits = nbytes and constant_waits(hardware, nbytes, self.flash_reads / nbytes)
        return self + Cost(waits=waits, flash_reads=-self.flash_reads)

    def from_cold(self, hardware: Hardware) -> "Cost":
        return self + Cost(waits=read_waits(hardware, self.code_bytes))
