"""What the compiler knows of a chip when it chooses kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

from tensorkiln.errors import InputError


@dataclass(frozen=True)
class Hardware:
    registers: int  # the core's own, less the stack pointer and any that are reserved
    simd_bytes: int  # 0, 4 for the DSP extension, or 16 for Helium
    fpu: bool
    cache_line_bytes: int  # what one access to flash brings
    cache_bytes: int  # in front of flash
    flash_wait_states: int
    ram_bytes: int | None  # that the arena may take
    flash_bytes: int | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_open = value is None and name in ("ram_bytes", "flash_bytes")
            least = 0 if name in ("simd_bytes", "fpu", "cache_bytes", "flash_wait_states") else 1
            if not (is_open or (isinstance(value, int) and value >= least)):
                raise InputError(
                    f"hardware: {name} must be a whole number from {least}, not {value!r}"
                )

    def overridden(self, changes: "Hardware | Mapping[str, int | None] | None") -> Self:
        given = vars(changes) if isinstance(changes, Hardware) else dict(changes or {})
        names = [field.name for field in fields(self)]
        if unknown := given.keys() - names:
            raise InputError(f"hardware has no {min(unknown)!r}, only {', '.join(names)}")
        return replace(self, **given)

    def flash_cycles(self, nbytes: float) -> float:
        """What reading so much past the cache costs in waiting."""
        return nbytes / self.cache_line_bytes * self.flash_wait_states
