"""Times the layers of one inference, in the best way that a board allows."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tensorkiln import api, meter
from tensorkiln.boards import Board, find_board
from tensorkiln.bundle import Bundle
from tensorkiln.errors import BoardError
from tensorkiln.meter.rig import RIGS, Rig
from tensorkiln.model_file import PathLike
from tensorkiln.project.project import Project
from tensorkiln.rpc.device import Device
from tensorkiln.support.keywords import only
from tensorkiln.support.progress import working
from tensorkiln.tensors import Array

_RUNS = 3  # the least time of each layer counts, which leaves out most interrupts


@dataclass(frozen=True)
class Times:
    source: Literal["hardware", "modelled", "instructions", "host"]
    unit: str
    layers: list[int]
    total: int
    hz: int | None  # of the unit, where it is one of time
    outputs: list[Array]


class Stopwatch:
    def __init__(self, board: PathLike, keywords: Mapping[str, Any]) -> None:
        """`keywords` are as for `deploy`."""
        self._board = board
        self._connection = only(keywords, api.ConnectionOptions)
        self.keywords = only(keywords, *api.BUILDING)
        is_elsewhere = keywords.get("port") or keywords.get("runner")
        self._rig = None if is_elsewhere else _rig(board)

    def build(self, model: PathLike | Bundle) -> Project:
        keywords: dict[str, Any] = self.keywords | {"profiled": not self._rig}
        if isinstance(model, Bundle):
            # The user's functions may call the model, which a bundle of trials does not hold.
            keywords = only(keywords | {"functions": None}, api.BuildOptions)
        return api.build(model, self._board, **keywords)

    def time(self, project: Project, sample: Sequence[Array]) -> Times:
        if not self._rig:
            with api.deploy(project, **self._connection) as device:
                return _on_device(device, sample, len(project.bundle.manifest["layers"]))
        inputs = [array[None] for array in sample]
        with working(f"Measuring {project.bundle.name}"):
            found = meter.measure(project.bundle, project.board.cpu, inputs, self._rig)
        outputs = [array[0] for array in found.outputs]
        if found.unit == "instructions":
            unit = "instructions, counted in emulation"
            return Times("instructions", unit, found.layers, found.cycles, None, outputs)
        return Times("modelled", found.unit, found.layers, found.cycles, None, outputs)


def _rig(name: PathLike) -> Rig | None:
    """For an emulated board: the meter's machine for its CPU, with the board's compiler."""
    try:
        board: Board = find_board(name)
    except BoardError:  # only Zephyr knows it, or building will say what is wrong
        return None
    rig = RIGS.get(str(board.cpu))
    if not (board.emulator and board.bare_metal and rig and rig.qemu):
        return None
    flags = [flag for flag in board.bare_metal.flags if flag != "--specs=nano.specs"]
    rig = replace(rig, toolchain=board.bare_metal.toolchain, flags=flags)
    if obstacle := meter.obstacle(rig):
        warnings.warn(f"{obstacle}, so the figures are instructions, not cycles", stacklevel=2)
        return None
    return rig


def _on_device(device: Device, sample: Sequence[Array], count: int) -> Times:
    runs = []
    for _ in range(1 if device.info.ns_per_instruction else _RUNS):
        device.reset()
        tick_hz, counter_hz = device.call("profile_start")
        result = device.run(*sample)
        runs.append([device.call("profile_read", index) for index in range(count)])
    low, high, counted = np.array(runs, np.int64).reshape(len(runs), count, 3).transpose(2, 0, 1)
    ticks, outputs = high << 32 | low, list(result) if isinstance(result, tuple) else [result]

    def times(source: Any, unit: str, values: Array, hz: int | None) -> Times:
        layers = np.rint(values.min(axis=0)).astype(np.int64).tolist()
        return Times(source, unit, layers, sum(layers), hz, outputs)

    if step := device.info.ns_per_instruction:
        instructions = ticks * (1e9 / tick_hz / step)
        return times("instructions", "instructions, counted in emulation", instructions, None)
    if device.info.board == "host":
        return times("host", "nanoseconds, measured on the host", ticks, tick_hz)
    if not counter_hz:
        unit = f"cycles of a {tick_hz / 1e6:g} MHz clock, measured on hardware"
        return times("hardware", unit, ticks, tick_hz)
    cycles = unwrapped(counted, ticks * (counter_hz / tick_hz))
    return times("hardware", "cycles, measured on hardware", cycles, counter_hz)


def unwrapped(counted: Array, roughly: Array) -> Array:
    """Counts of 32 bits, with the wraps that a rough figure for each tells."""
    return np.asarray(
        counted + 2**32 * np.rint((roughly - counted) / 2**32).clip(0).astype(np.int64)
    )
