"""One model's way from float to a quantized file, with the checks along it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorkiln import api
from tensorkiln.batches import Batch
from tensorkiln.edits.constants import with_constants
from tensorkiln.errors import InputError, ModelError
from tensorkiln.evaluation.data_set import DataSet
from tensorkiln.evaluation.exam import NO_TRUTH, is_classifier
from tensorkiln.evaluation.scores import Classification, Regression, score
from tensorkiln.evaluation.targets import chosen_classes
from tensorkiln.manifest import describe_fallbacks
from tensorkiln.model_file import ModelFile
from tensorkiln.native import LoadedModel
from tensorkiln.options import meaning_of
from tensorkiln.quantization import checks
from tensorkiln.quantization.costs import Target
from tensorkiln.quantization.driving import driving
from tensorkiln.quantization.options import Quantizing
from tensorkiln.quantization.recipe import Precision, Quantizer, Recipe, Sample
from tensorkiln.quantization.report import Quantization, Sensitivity, Side, points_lost
from tensorkiln.quantization.trials import Trials
from tensorkiln.support import extras
from tensorkiln.support.progress import counting, working
from tensorkiln.tensors import Array

_PROBING_SAMPLES = 32  # on which each layer is tried alone


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    file: ModelFile
    answers: Array  # of the compiled model


class Job:
    """Whatever is reported of a model comes from its compiled code."""

    def __init__(
        self, model: ModelFile, data: DataSet, wishes: Quantizing, target: Target, scratch: Path
    ) -> None:
        make_quantizer = _quantizer_for(model)
        self._model, self._data, self._wishes, self._target = model, data, wishes, target
        self._scratch, self._meaning = scratch, meaning_of(target.options)
        original = LoadedModel(api.cached_bundle(model.path, "generic", self._meaning))
        model = with_constants(model, self._meaning.pop("constants", None))
        batch, self._place = data.batch(original.inputs), data.scored(original.outputs)
        self._samples, self._output = list(batch), original.outputs[self._place]
        self._targets = data.targets(self._output, len(batch))
        if wishes.max_loss is not None and not (self._targets and self._targets.classes):
            problem = "float targets mean regression" if self._targets else NO_TRUTH
            raise InputError(f"--max-loss needs each sample's class: {problem}")
        checks.check_samples(original.inputs, self._samples)
        self._exact = data.run(original, batch, self._place, "Running the float model")
        checks.check_answers(self._exact)
        self._calibration = _spread(self._samples, wishes.calibration_samples)
        restarts = bool(original.bundle.manifest["state_bytes"]) and not data.keeps_state
        with working("Calibrating"), driving(model):
            self._quantizer: Quantizer = make_quantizer(model, self._calibration)
            probing = _spread(self._calibration, _PROBING_SAMPLES)
            self._trials = Trials(self._quantizer, probing, self._place, restarts)
        if not self._quantizer.layers:
            raise ModelError(f"{model.path} has no float layers to quantize")
        self._precision = Precision(int(wishes.activations.removeprefix("int")), wishes.weight_bits)

    def best(self) -> Candidate:
        """The first that is within the allowed loss, or else the one that loses the least."""
        recipe, limit = (
            dict.fromkeys(self._quantizer.layers, self._precision),
            self._wishes.max_loss,
        )
        best = self._compiled(recipe, self._quantized(recipe))
        if limit is None or self._loss(best.answers) <= limit:
            return best
        untried = []
        for better in counting(self._trials.better_recipes(recipe), "Raising layers", "recipe"):
            file = self._quantized(better)
            loss = self._loss(self._trials.answers(file, self._samples))
            if loss > limit:
                untried.append((loss, better, file))
            elif self._loss((best := self._better(best, better, file)).answers) <= limit:
                return best
        if untried:
            best = self._better(best, *min(untried, key=lambda each: each[0])[1:])
        return best

    def report(self, chosen: Candidate, path: Path) -> Quantization:
        output, answers, target = self._output, chosen.answers, self._target
        ratios = self._trials.signal_to_noise(chosen.recipe)
        bundle = target.compile(self._saved(chosen.file), constants=None)
        in_float = [layer.title for layer in self._quantizer.left_in_float(chosen.file)]
        if in_float:
            warnings.warn(
                "these layers are left in float:\n  " + "\n  ".join(in_float), stacklevel=2
            )
        if fallbacks := describe_fallbacks(bundle.manifest):
            warnings.warn(fallbacks, stacklevel=2)
        with working("Measuring both models"):
            costs = (
                target.cost(target.compile(self._model.path, ram_limit=None)),
                target.cost(bundle),
            )
        agreement = None
        if is_classifier(output, self._targets):
            agreement = float(
                np.mean(chosen_classes(output, answers) == chosen_classes(output, self._exact))
            )
        raised = {layer.title: str(p) for layer, p in chosen.recipe.items() if p != self._precision}
        return Quantization(
            path,
            target.name,
            "mixed" if raised else str(self._precision),
            len(self._samples),
            len(self._calibration),
            Side(costs[0], score(output, self._exact, self._targets)),
            Side(costs[1], score(output, answers, self._targets)),
            agreement,
            Regression.of(answers, self._exact),
            [Sensitivity(layer.title, ratio) for layer, ratio in ratios.items()],
            raised,
            in_float,
            self._wishes.max_loss,
        )

    def _quantized(self, recipe: Recipe) -> ModelFile:
        with driving(self._model):
            return self._quantizer.quantize(recipe)

    def _saved(self, file: ModelFile) -> Path:
        self._scratch.write_bytes(file.data)
        return self._scratch

    def _compiled(self, recipe: Recipe, file: ModelFile) -> Candidate:
        model = LoadedModel(api.cached_bundle(self._saved(file), "generic", self._meaning))
        with warnings.catch_warnings(action="ignore"):  # of clipping, beyond the calibrated range
            batch = Batch(
                model.inputs, [np.stack(a) for a in zip(*self._samples, strict=True)], "real"
            )
        return Candidate(
            recipe, file, self._data.run(model, batch, self._place, "Running the quantized model")
        )

    def _better(self, best: Candidate, recipe: Recipe, file: ModelFile) -> Candidate:
        try:
            other = self._compiled(recipe, file)
        except ModelError:  # some operator has no form in that precision
            return best
        return other if self._loss(other.answers) < self._loss(best.answers) else best

    def _loss(self, answers: Array) -> float:
        before, after = (
            score(self._output, rows, self._targets) for rows in (self._exact, answers)
        )
        assert isinstance(before, Classification)
        assert isinstance(after, Classification)
        return points_lost(before.accuracy, after.accuracy)


def _quantizer_for(model: ModelFile) -> Callable[[ModelFile, Sequence[Sample]], Quantizer]:
    kind: Callable[[ModelFile, Sequence[Sample]], Quantizer]
    if model.format == "onnx":
        extras.require("quantize", "onnxruntime")
        from tensorkiln.quantization import onnx_quantizer

        is_quantized, kind = onnx_quantizer.is_quantized(model), onnx_quantizer.OnnxQuantizer
    else:
        extras.require("quantize", "ai_edge_quantizer")
        from tensorkiln.quantization import tflite_quantizer

        is_quantized, kind = tflite_quantizer.is_quantized(model), tflite_quantizer.TfliteQuantizer
    if is_quantized:
        raise ModelError(
            f"{model.path} is already quantized, wholly or in part; start from the float model"
        )
    return kind


def _spread(samples: Sequence[Sample], most: int) -> list[Sample]:
    """Evenly, since a folder's samples come class by class."""
    count = min(most, len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]
