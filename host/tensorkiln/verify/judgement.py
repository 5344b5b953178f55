"""Runs both sides on the same inputs, and decides whether the device is right."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.batches import Batch, Runner
from tensorkiln.errors import ModelError
from tensorkiln.model_editing import Editor, editor_for
from tensorkiln.model_editing.constants import with_constants
from tensorkiln.model_file import ModelFile
from tensorkiln.samples import seeded_inputs
from tensorkiln.tensors import Array
from tensorkiln.verify.alignment import aligned, with_names
from tensorkiln.verify.columns import Column
from tensorkiln.verify.comparison import EXACT, Comparison, Tolerance, Verdict, distances, rows
from tensorkiln.verify.layers import NARROW_WEIGHTS, LayerwiseResult, judge_layers, judged_in_float
from tensorkiln.verify.reference import ask_reference, require_references
from tensorkiln.verify.runtimes import MICRO
from tensorkiln.verify.spectra import transforms

_SPECTRAL = "to the float rounding of the spectrum"
_CONTROL_SAMPLES = 2


def verify(
    device: Runner, model: ModelFile, batch: Batch, weights: str | None = None, **options: Any
) -> Verdict:
    """Both sides start from the initial state. The keywords are the build's compile options."""
    require_references(model)
    model = with_constants(model, options.pop("constants", None))
    verdict = _judge(device, model, batch, weights, options)
    if not (verdict.agrees and any(each.agreement == _SPECTRAL for each in verdict.outputs)):
        return verdict
    # Empty bins could excuse much, so the device must also be right where rounding excuses little.
    noise = seeded_inputs(device.inputs, _CONTROL_SAMPLES)
    inputs = [np.concatenate([np.zeros_like(array[:1]), array]) for array in noise]
    control = _judge(device, model, Batch(device.inputs, inputs), weights, options)
    if control.agrees:
        return replace(verdict, notes=[*verdict.notes, "It also agrees on silence and on noise."])
    note = "These samples are silence and then noise. In yours, nearly empty bins hid the fault."
    return replace(control, notes=[*control.notes, note])


def _judge(
    device: Runner, model: ModelFile, batch: Batch, weights: str | None, options: dict[str, Any]
) -> Verdict:
    editor, samples, options = editor_for(model), len(batch), options | {"weights": weights}
    inputs = [Column(batch, place) for place in range(len(device.inputs))]
    if options.get("quantized_io"):  # the file's ends are still floats
        ends = zip(inputs, editor.takes_floats, strict=True)
        inputs = [replace(column, dequantizes=is_float) for column, is_float in ends]
    try:
        answers = ask_reference(model, with_names(device.inputs, inputs), samples, **options)
        answers = replace(answers, outputs=aligned(answers, device.outputs))
    except ModelError:
        if not judged_in_float(editor):
            raise
        answers = None
    device.reset()
    steps = _steps(editor, len(device.outputs))
    actual = [array.reshape(samples, array.size // samples) for array in device.run_batch(batch)]

    def compared(expected: Sequence[Array], tolerances: Sequence[Tolerance]) -> list[Comparison]:
        return [
            Comparison.of(
                spec.name,
                spec.dequantize(got) if wanted.dtype.kind == "f" else got,
                wanted,
                tolerance,
            )
            for spec, got, wanted, tolerance in zip(
                device.outputs, actual, expected, tolerances, strict=True
            )
        ]

    if answers:
        rounds_otherwise = answers.runtime != MICRO and any(p.roundings for p in editor.probes)
        tolerances = [_direct_tolerance(step * rounds_otherwise, weights) for step in steps]
        if model.format == "onnx":
            from tensorkiln.verify.classical import cancellation  # ONNX is slow to import

            error = cancellation(model)
            tolerances = [replace(tolerance, cancellation=error) for tolerance in tolerances]
        direct = Verdict(
            answers.runtime, samples, compared(answers.outputs, tolerances), answers.notes
        )
        if direct.agrees or not (rounds_otherwise or judged_in_float(editor) or transforms(editor)):
            return direct

    layerwise = judge_layers(editor, inputs, samples, options)
    if layerwise.fault:
        verdict = (
            direct
            if answers
            else Verdict(layerwise.runtime, samples, [layerwise.fault], layerwise.notes)
        )
        note = f"Given the same inputs on both sides, {layerwise.fault}"
        return replace(
            verdict, notes=[*verdict.notes, note], first_differing_layer=layerwise.fault.name
        )
    is_quantized = any(probe.roundings for probe in editor.probes)
    tolerances = _layerwise_tolerances(
        steps, layerwise, answers.outputs if answers and is_quantized else None
    )
    tolerances = [
        replace(tolerance, wording=_SPECTRAL, span=span) if span else tolerance
        for tolerance, span in zip(tolerances, layerwise.spans, strict=True)
    ]
    outputs, bound = (
        compared(layerwise.outputs, tolerances),
        "one step" if is_quantized else "rounding",
    )
    note = (
        f"A build for this machine has each of {layerwise.layers} layers within {bound} of the "
        "reference, given the same inputs. The device was compared with that build."
    )
    return Verdict(layerwise.runtime, samples, outputs, [*layerwise.notes, note])


def _steps(editor: Editor, outputs: int) -> list[float]:
    """The outputs beyond the file's own are counts."""
    steps = {probe.tensor: probe.step for probe in editor.probes}
    return [steps.get(tensor, 0) for tensor in editor.outputs] + [0] * (
        outputs - len(editor.outputs)
    )


def _direct_tolerance(step: float, weights: str | None) -> Tolerance:
    if weights:
        return Tolerance(f"within {weights}'s rounding", step, NARROW_WEIGHTS)
    return Tolerance("within one step", step) if step else EXACT


def _layerwise_tolerances(
    steps: list[float], layerwise: LayerwiseResult, reference: list[Array] | None
) -> list[Tolerance]:
    """Integers are the same on every core. With floats among them, the device may be as far from
    the host build as that is from the reference, since both pairs differ by rounding alone."""
    if not (layerwise.has_float_layers and reference):
        return [Tolerance("layer by layer")] * len(layerwise.outputs)
    drifts = [
        distances(rows(a), rows(b)) for a, b in zip(layerwise.outputs, reference, strict=True)
    ]
    return [
        Tolerance("layer by layer", max(step, drift.max(initial=0, where=np.isfinite(drift))))
        for step, drift in zip(steps, drifts, strict=True)
    ]
