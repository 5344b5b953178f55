"""Gets a reference runtime's answers. It runs in its own process, as it may abort."""

import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import InputError, ModelError
from tensorkiln.model_file import ModelFile
from tensorkiln.support import extras
from tensorkiln.support.tools import run_tool
from tensorkiln.tensors import Array
from tensorkiln.verify.columns import Samples
from tensorkiln.verify.runtimes import LITERT, MICRO, ONNX_RUNTIME, RUNTIMES, reference_for

_PROGRAM = "import sys; from tensorkiln.verify.runtimes import main; main(*sys.argv[1:])"


@dataclass(frozen=True)
class Answers:
    runtime: str
    outputs: list[Array]  # with a leading axis of samples
    shapes: list[Array]  # of each output in each sample, before zeros made them alike
    notes: list[str] = field(default_factory=list)


def require_references(model: ModelFile) -> None:
    if model.format == "onnx":
        extras.require("verify", RUNTIMES[ONNX_RUNTIME][0])


def ask_reference(
    model: ModelFile, inputs: Sequence[Samples], samples: int, **options: Any
) -> Answers:
    """From the initial state. The keywords are the build's compile options."""
    runtime, notes = reference_for(model), []
    if model.format == "tflite":
        from tensorkiln.verify.survey import Survey

        survey = Survey.of(model)
        if survey.has_signal_operators:
            if sys.platform != "linux":
                raise ModelError(f"only {MICRO} runs Signal operators, and only on Linux")
            extras.require("verify", RUNTIMES[MICRO][0])
            return _ask(MICRO, model, inputs, samples, options)
        obstacle = survey.obstacle_to_micro
        if options.get("shapes") and survey.has_open_inputs:
            obstacle = "it cannot resize an input"
        if survey.has_quantized_activations and not obstacle:
            if sys.platform != "linux":
                obstacle = "it is published only for Linux"
            else:
                extras.require("verify", RUNTIMES[MICRO][0])
                try:
                    return _ask(MICRO, model, inputs, samples, options)
                except _RuntimeFailedError as error:
                    obstacle = error.log
        if survey.has_quantized_activations:
            runtime = LITERT
            notes.append(f"{LITERT} stands in for {MICRO}, which cannot run this: {obstacle}.")
        if survey.has_hybrid_layers:
            notes.append(f"{LITERT} was given the quantized weights of float layers as floats.")
    return replace(_ask(runtime, model, inputs, samples, options), notes=notes)


class _RuntimeFailedError(ModelError):
    """Its `log` is the gist of what the runtime said."""


def _ask(
    runtime: str,
    model: ModelFile,
    inputs: Sequence[Samples],
    samples: int,
    options: Mapping[str, Any],
) -> Answers:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _require_room(folder, inputs, samples)
        data = model.load_onnx().SerializeToString() if model.format == "onnx" else model.data
        (folder / "model").write_bytes(data)
        for place, column in enumerate(inputs):  # a sample at a time, as all may not fit in RAM
            with (folder / f"{place}.samples").open("wb") as file:
                for index in range(samples):
                    np.save(file, column[index])
        program = [sys.executable, "-P", "-c", _PROGRAM]
        try:
            run_tool([*program, runtime, folder, str(samples)], ModelError)
        except ModelError as error:
            reason = _gist(runtime, error.log)
            failure = _RuntimeFailedError(f"{runtime} cannot run {model.path}: {reason}")
            failure.log = reason
            raise failure from None
        with np.load(folder / "outputs.npz") as outputs, np.load(folder / "shapes.npz") as shapes:
            return Answers(runtime, list(outputs.values()), list(shapes.values()))


def _require_room(folder: Path, inputs: Sequence[Samples], samples: int) -> None:
    needed = samples * sum(column[0].nbytes for column in inputs)
    if needed > (room := shutil.disk_usage(folder).free / 2):
        raise InputError(
            f"{samples:,} samples need {needed / 1e9:,.1f} GB in {folder.parent}, over half of the "
            f"{2 * room / 1e9:,.1f} GB that are free; give fewer, or a longer --hop"
        )


def _gist(runtime: str, log: str) -> str:
    """TensorFlow Lite Micro prints the cause first, and then raises an error that says little."""
    lines = [line.strip() for line in log.splitlines() if line.strip()] or ["it crashed"]
    is_first = runtime == MICRO and not lines[0].startswith("Traceback")
    return lines[0 if is_first else -1].removeprefix("RuntimeError: ").rstrip(".")[:300]
