"""Tries recipes in the format's own runtime, to learn which layers suffer and what mends them."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from tensorkiln.model_file import ModelFile
from tensorkiln.quantization.driving import driving
from tensorkiln.quantization.recipe import FLOAT, Layer, Precision, Quantizer, Recipe, Sample
from tensorkiln.support.progress import counting
from tensorkiln.tensors import Array


class Trials:
    """`restarts` is for a model with state that each sample must find fresh."""

    def __init__(
        self, quantizer: Quantizer, samples: Sequence[Sample], output: int, restarts: bool
    ) -> None:
        self._quantizer, self._samples = quantizer, samples
        self._output, self._restarts = output, restarts
        self._exact = self.answers(quantizer.prepared, samples).astype(np.float64)
        self.noise = cache(self._noise)

    def answers(self, model: ModelFile, samples: Sequence[Sample]) -> Array:
        """The scored output's real values, with a row for each sample."""
        with driving(model):
            infer, rows = self._quantizer.start(model), []
            for sample in samples:
                rows.append(infer(list(sample))[self._output].ravel())
                infer = self._quantizer.start(model) if self._restarts else infer
        return np.stack(rows)

    def signal_to_noise(self, recipe: Recipe) -> dict[Layer, float]:
        """In decibels, from the worst. Layers that add no noise are left out."""
        layers = [layer for layer in recipe if recipe[layer] != FLOAT]
        noises = {
            layer: self.noise(layer, recipe[layer])
            for layer in counting(layers, "Trying each layer", "layer")
        }
        signal = float(np.mean(self._exact**2))
        worst_first = sorted(layers, key=lambda layer: -noises[layer])
        return {
            each: 10 * math.log10(signal / noises[each])
            for each in worst_first
            if noises[each] and signal
        }

    def better_recipes(self, recipe: Recipe) -> Iterator[Recipe]:
        """Each raises the noisiest layers of the one before, a growing number at a time.

        They end before the last layer with weights would be float, as that is no quantized model.
        """
        recipe, raised = dict(recipe), 0
        while True:
            for _ in range(1 + raised // 4):
                layers = [layer for layer in recipe if recipe[layer] != FLOAT]
                weighted = [layer for layer in layers if layer.has_weights] or layers
                if len(weighted) == 1 and recipe[weighted[0]].raised() == FLOAT:
                    layers.remove(weighted[0])
                noises = {layer: self.noise(layer, recipe[layer]) for layer in layers}
                if not any(noises.values()):
                    yield dict(recipe)
                    return
                worst = max(layers, key=noises.__getitem__)
                recipe[worst], raised = recipe[worst].raised(), raised + 1
            yield dict(recipe)

    def _noise(self, layer: Layer, precision: Precision) -> float:
        """The output's mean square error when this layer alone is quantized."""
        recipe = dict.fromkeys(self._quantizer.layers, FLOAT) | {layer: precision}
        with driving(self._quantizer.prepared):
            answers = self.answers(self._quantizer.quantize(recipe), self._samples)
        # A value that rounds to zero before a logarithm gives no number. It counts as all lost.
        lost = np.abs(self._exact).max()
        errors = np.nan_to_num(answers - self._exact, nan=lost, posinf=lost, neginf=lost)
        return float(np.mean(errors**2))
