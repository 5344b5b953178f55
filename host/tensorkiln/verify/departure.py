"""Finds the first layer at which a device departs from the reference.

Each trial is the model with an inner tensor as its output. They go in order, not by bisection: a
later layer can hide a fault.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorkiln.batches import Batch
from tensorkiln.errors import DoesNotFitError, ModelError, WrongBuildError
from tensorkiln.model_editing import Probe, editor_for
from tensorkiln.model_file import ModelFile
from tensorkiln.rpc.device import Device
from tensorkiln.verify.judgement import verify


def first_departure(
    model: ModelFile, batch: Batch, deploy: Callable[[Path], Device], **options: Any
) -> str | None:
    editor = editor_for(model)
    probes = editor.probes
    if model.format == "onnx":  # in a quantized graph, only codes are what the kernels compute
        probes = [probe for probe in probes if probe.is_boundary] or probes
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, model.path.name)

        def differs(probe: Probe) -> bool:
            path.write_bytes(editor.with_outputs([probe.tensor]).data)
            try:
                with deploy(path) as device:
                    return not verify(device, ModelFile.read(path), batch, **options).agrees
            except (ModelError, DoesNotFitError, WrongBuildError):  # this one cannot be tried
                return False

        return next((probe.layer for probe in probes if differs(probe)), None)
