"""What the compiler and the meter know of a chip."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

from tensorkiln.errors import InputError

_SIZES, _WAYS = ("ram_bytes", "flash_bytes"), ("cache_ways", "data_cache_ways")
_MAY_BE_NONE = (*_SIZES, *_WAYS, "data_cache_bytes", "next_line_wait_states")
_POSITIVE = (*_SIZES, *_WAYS, "registers", "cache_line_bytes")


@dataclass(frozen=True)
class Hardware:
    registers: int  # the core's own, less the stack pointer and any that are reserved
    simd_bytes: int  # 0, 4 for the DSP extension, or 16 for Helium
    fpu: bool
    cache_line_bytes: int  # what one access to flash brings
    cache_bytes: int  # in front of flash: for code, and for data unless that has its own
    flash_wait_states: int  # cycles lost for each line that no cache holds
    ram_bytes: int | None  # that the arena may take
    flash_bytes: int | None
    data_cache_bytes: int | None = None  # None where one cache serves code and data
    prefetch: bool = False  # whether the next line of code is read while this one runs
    dual_issue: bool = False  # whether a load can start in the same cycle as arithmetic
    cache_ways: int | None = None  # None where a line can go anywhere in the cache
    data_cache_ways: int | None = None
    # Where the prefetch follows misses, of code and data alike: the wait for the line after one.
    next_line_wait_states: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_open = value is None and name in _MAY_BE_NONE
            least = 1 if name in _POSITIVE else 0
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

    def without_wait_states(self) -> Self:
        """The same core as an emulator has it: its memory needs no cache."""
        return replace(
            self,
            flash_wait_states=0,
            cache_line_bytes=4,
            cache_bytes=0,
            data_cache_bytes=None,
            prefetch=False,
            cache_ways=None,
            data_cache_ways=None,
            next_line_wait_states=None,
        )
