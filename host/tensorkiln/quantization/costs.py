"""What a model takes on the core or the board that it is meant for."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tensorkiln import api, meter
from tensorkiln.boards import find_board
from tensorkiln.bundle import Bundle
from tensorkiln.cpus import find_cpu
from tensorkiln.errors import BuildError, DeviceError, InputError, MissingToolError, summary
from tensorkiln.model_file import PathLike

DEFAULT_CPU = "cortex-m4"


@dataclass(frozen=True)
class Cost:
    """Where it cannot be measured, flash is the parameters alone, and RAM the arena."""

    flash: int
    ram: int
    cycles: int | None = None
    unit: str | None = None  # of `cycles`
    seconds: float | None = None  # at the board's clock


@dataclass(frozen=True)
class Target:
    name: str
    cpu: str
    clock_hz: int | None
    options: Mapping[str, Any]

    @classmethod
    def of(cls, cpu: str | None, board: PathLike | None, options: Mapping[str, Any]) -> Self:
        if board is None:
            name = find_cpu(cpu or DEFAULT_CPU).name
            return cls(name, name, None, options)
        found = find_board(board)
        if not found.cpu:
            raise InputError(f"{found.name} does not name its core; give --cpu in place of --board")
        if cpu not in (None, found.cpu):
            raise InputError(
                f"{found.name} has a {found.cpu}, not a {cpu}; give only one of the two"
            )
        # The float model is worth its figures even if it does not fit.
        chip = replace(found.chip, ram_bytes=None, flash_bytes=None)
        hardware = chip.overridden(options.get("hardware"))
        return cls(found.name, found.cpu, found.clock_hz, {**options, "hardware": hardware})

    def compile(self, model: Path, **changes: Any) -> Bundle:
        return api.cached_bundle(model, self.cpu, {**self.options, **changes})

    def cost(self, bundle: Bundle) -> Cost:
        unmeasured = Cost(bundle.parameter_bytes, bundle.arena_bytes)
        if not find_cpu(self.cpu).machine:
            return unmeasured
        try:
            found = meter.measure(bundle)
        except (MissingToolError, BuildError, DeviceError) as error:
            warnings.warn(
                f"{bundle.name} could not be timed, and its sizes leave out code and stack: "
                f"{summary(error).rstrip(':')}",
                stacklevel=2,
            )
            return unmeasured
        seconds = found.cycles / self.clock_hz if self.clock_hz and "cycles" in found.unit else None
        return Cost(found.flash, found.ram, found.cycles, found.unit, seconds)
