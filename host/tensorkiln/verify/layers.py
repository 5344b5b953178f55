"""Judges a model layer by layer, if it is quantized or computes a spectrum.

Two right implementations round differently now and then, and the layers that follow spread each
such step. So no tight bound holds for the outputs of a deep model, but one does for each layer that
is given the same inputs on both sides. A device shows no inner tensors. A host build does:
the same model with those as further outputs, compiled for this machine.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln import api
from tensorkiln.model_editing import Editor, Probe
from tensorkiln.model_file import ModelFile
from tensorkiln.native import LoadedModel
from tensorkiln.options import meaning_of
from tensorkiln.tensors import Array, TensorSpec, round_half_away
from tensorkiln.tflite_micro_gaps import JUDGED_IN_FLOAT
from tensorkiln.verify.alignment import in_fixed_form, with_names
from tensorkiln.verify.columns import Samples
from tensorkiln.verify.comparison import Comparison, Span, Tolerance
from tensorkiln.verify.reference import ask_reference
from tensorkiln.verify.runtimes import MICRO
from tensorkiln.verify.spectra import as_declared, spans, transforms

_BYTES_AT_ONCE = 2**27
NARROW_WEIGHTS = 0.05  # of the largest value, for all that `--weights` rounds


@dataclass(frozen=True)
class LayerwiseResult:
    """What came of comparing a host build with the reference."""

    runtime: str
    notes: list[str]
    layers: int
    outputs: list[Array]
    has_float_layers: bool  # whose last bits, and so the codes after them, may vary with the core
    fault: Comparison | None  # the first layer that is wrong, named as such
    spans: list[Span | None]  # for each output, what the rounding of Fourier transforms allows


def judged_in_float(editor: Editor) -> list[Probe]:
    """The quantized layers whose integer kernel is no fit reference."""
    return [
        probe for probe in editor.probes if probe.operator in JUDGED_IN_FLOAT and probe.roundings
    ]


def judge_layers(
    editor: Editor, inputs: Sequence[Samples], samples: int, options: Mapping[str, Any]
) -> LayerwiseResult:
    weights = options.get("weights")
    options = meaning_of(options) | {"weights": weights}
    spectra = transforms(editor)
    ends = {*editor.outputs, *(probe.tensor for probe in spectra)}
    probes = [p for p in editor.probes if p.is_boundary or p.tensor in ends]
    tensors = [*editor.outputs, *(p.tensor for p in probes if p.tensor not in editor.outputs)]
    host, places = (
        _load(editor.with_outputs(tensors), options),
        [tensors.index(p.tensor) for p in probes],
    )
    specs = [host.outputs[place] for place in places]
    counted = {spec.counted.output for spec in host.outputs[: len(editor.outputs)] if spec.counted}
    counts = sorted(counted.difference(range(len(tensors))))  # which the file does not have
    in_float = judged_in_float(editor)
    apart = editor.taken_apart(
        dict(zip(probes, map(as_declared, probes, specs), strict=True)), in_float
    )
    manifest = host.bundle.manifest
    at_once = max(_BYTES_AT_ONCE // max(sum(spec.nbytes for spec in (*host.inputs, *specs)), 1), 1)
    at_once = samples if manifest["state_bytes"] else at_once  # each reference starts afresh
    outputs, fault = [], None
    kept: dict[Probe, list[Array]] = {p: [] for p in probes if spectra and p.tensor in ends}
    for start in range(0, samples, at_once):
        given, count = (
            [array[start : start + at_once] for array in inputs],
            min(at_once, samples - start),
        )
        ours = _run(host, given, count)
        outputs.append([*ours[: len(editor.outputs)], *(ours[place] for place in counts)])
        fed = [ours[place] for place in places]
        answers = ask_reference(apart, [*with_names(host.inputs, given), *fed], count, **options)
        for probe, spec, got, wanted in zip(probes, specs, fed, answers.outputs, strict=True):
            if probe in kept:
                kept[probe].append(got)
            wanted = in_fixed_form(spec, wanted)
            is_exact = answers.runtime == MICRO and probe not in in_float
            steps = 0 if is_exact else probe.roundings * (probe.step or _least_step(wanted))
            tolerance = Tolerance(
                absolute=steps, relative=NARROW_WEIGHTS * bool(weights), must_vary=False
            )
            wanted = _codes(spec, wanted, got) if probe in in_float else wanted
            if (
                not fault
                and (found := Comparison.of(probe.layer, got, wanted, tolerance)).differing
            ):
                fault = found
    notes = answers.notes
    if kinds := " and ".join(sorted({probe.operator for probe in in_float})):
        notes = [
            *notes,
            f"Its integer {kinds} can be wrong or missing, so its float form was the reference.",
        ]
    values = {p: (specs[probes.index(p)], np.concatenate(parts)) for p, parts in kept.items()}
    found_spans = {} if fault else spans(editor, with_names(host.inputs, inputs), values, options)
    return LayerwiseResult(
        answers.runtime,
        notes,
        len(probes),
        [np.concatenate(parts) for parts in zip(*outputs, strict=True)],
        any(
            layer.get("fallback")
            or (layer.get("arithmetic") == "float32" and layer["multiply_adds"])
            for layer in manifest["layers"]
        )
        or any(probe.operator.startswith("DynamicQuantize") for probe in probes),
        fault,
        [found_spans.get(tensor) for tensor in editor.outputs] + [None] * len(counts),
    )


def _load(model: ModelFile, options: Mapping[str, Any]) -> LoadedModel:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        path.write_bytes(model.data)
        return LoadedModel(api.cached_bundle(path, "generic", options))


def _run(host: LoadedModel, inputs: Sequence[Array], samples: int) -> list[Array]:
    results = [host(*(array[index] for array in inputs)) for index in range(samples)]
    return (
        [np.stack(arrays) for arrays in zip(*results, strict=True)]
        if host.nout > 1
        else [np.stack(results)]
    )


def _least_step(values: Array) -> float:
    """For what a loop or a branch has dequantized, where the file shows no one scale."""
    gaps = np.diff(np.unique(values[np.isfinite(values)]).astype(np.float64))
    return float(gaps.min()) if gaps.size > 1 else 0


def _codes(spec: TensorSpec, real: Array, ours: Array) -> Array:
    """Where there is no answer, as for 0 / 0, any is right."""
    assert spec.scale
    limits = np.iinfo(spec.dtype)
    steps = np.clip(real.astype(np.float64) / spec.scale + spec.zero_point, limits.min, limits.max)
    return np.where(np.isnan(steps), ours, round_half_away(steps)).astype(spec.dtype)
