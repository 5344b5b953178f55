"""Prices each step of a sliced model."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorkiln.bundle import Bundle, run_error
from tensorkiln.errors import InputError, MissingToolError
from tensorkiln.meter.cycles import billed
from tensorkiln.meter.plugin import obstacle
from tensorkiln.meter.rig import RIGS, Image
from tensorkiln.samples import seeded_inputs
from tensorkiln.support.folders import Files, write_folder
from tensorkiln.support.tools import find_tool
from tensorkiln.tensors import Array

_SAMPLES = 2
_MORE = -1

Run = list[tuple[int, int]]  # for each step, the pause at which it started, and its cycles


def time_steps(bundle: Bundle, inputs: Sequence[Array]) -> tuple[list[Run], list[int], list[Array]]:
    """For each sample: its steps, what the last of them returned, and its outputs."""
    rig, samples = RIGS[bundle.manifest["cpu"]], len(inputs[0]) if inputs else 1
    with tempfile.TemporaryDirectory() as scratch:
        image = Image(Path(scratch), bundle, rig, samples, in_steps=True)
        bills, outputs, _ = billed(image, inputs)
        records = np.fromfile(image.folder / "steps.bin", "<i4").reshape(-1, 2).tolist()
    runs, statuses = [Run()], []
    for (pause, status), bill in zip(records, bills, strict=True):
        runs[-1].append((pause, int(bill.sum())))
        if status != _MORE:
            runs.append([])
            statuses.append(status)
    return runs[:-1], statuses, outputs


def time_files(files: Files) -> list[Run]:
    """On seeded inputs, or on zeros if the model takes none of those."""
    with tempfile.TemporaryDirectory() as scratch:
        write_folder(Path(scratch), files)
        bundle = Bundle.open(scratch)
        _check_tools(bundle.manifest["cpu"])
        seeded = seeded_inputs(bundle.inputs, _SAMPLES)
        for inputs in seeded, [np.zeros_like(array) for array in seeded]:
            runs, statuses, _ = time_steps(bundle, inputs)
            if whole := [run for run, status in zip(runs, statuses, strict=True) if not status]:
                return whole
    raise InputError(f"--slice times a run, but on all trial inputs {run_error(statuses[0])}")


def _check_tools(cpu: str) -> None:
    try:
        find_tool(RIGS[cpu].compiler[0])
        problem = obstacle(RIGS[cpu])
    except MissingToolError as error:
        problem = str(error)
    if problem:
        raise MissingToolError(f"--slice measures its steps in QEMU, but {problem}")
