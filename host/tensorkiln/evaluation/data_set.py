"""Samples and their right answers, from files or from arrays."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from tensorkiln.batches import Batch, Runner
from tensorkiln.datafiles import Conversion, InputFiles, read_labels
from tensorkiln.datafiles.inputs import Origin
from tensorkiln.datafiles.truth import TruthFile
from tensorkiln.errors import InputError
from tensorkiln.evaluation.options import Scoring
from tensorkiln.evaluation.targets import Targets, targets_for
from tensorkiln.metadata import Metadata
from tensorkiln.model_file import PathLike
from tensorkiln.support.keywords import checked
from tensorkiln.support.progress import counting
from tensorkiln.tensors import Array, TensorSpec, as_array, order_inputs, unique_names


class DataSet:
    """Reads its files at once, so that a bad one is found before anything is built."""

    def __init__(self, inputs: Any, truth: Any, keywords: Mapping[str, Any]) -> None:
        self._conversion = Conversion(**checked(keywords, Conversion))
        self._scoring = Scoring(**checked(keywords, Scoring))
        labels = self._scoring.labels
        self._classes = (
            read_labels(Path(labels)) if isinstance(labels, str | os.PathLike) else labels
        )
        self._truth: Any = TruthFile(Path(truth)) if _is_path(truth) else truth
        paths = inputs if isinstance(inputs, list | tuple) else [inputs]
        self._given, self._files = inputs, None
        if paths and all(map(_is_path, paths)):
            ignored = tuple(Path(each) for each in (truth, labels) if _is_path(each))
            self._files = InputFiles(list(map(Path, paths)), self._conversion, True, ignored)

    @property
    def origins(self) -> list[Origin]:
        return self._files.origins if self._files else []

    def batch(self, specs: Sequence[TensorSpec]) -> Batch:
        arrays = self._arrays(specs)
        encoded = [
            spec.encode(a, self._meaning(spec, a)) for spec, a in zip(specs, arrays, strict=True)
        ]
        if not len(batch := Batch(specs, encoded)):
            raise InputError("the input holds no samples")
        return batch

    def batch_like(self, specs: Sequence[TensorSpec], other: Sequence[TensorSpec]) -> Batch:
        """For a second model: the real values of what was meant for the `other` one's inputs."""
        if [spec.shape for spec in specs] != [spec.shape for spec in other]:
            return self.batch(specs)
        pairs = zip(other, self._arrays(other), strict=True)
        return Batch(
            specs, [s.dequantize(a) if self._is_codes(s, a) else a for s, a in pairs], "real"
        )

    def scored(self, specs: Sequence[TensorSpec]) -> int:
        """Which of these outputs counts."""
        names, wanted = unique_names(specs), self._scoring.output_name
        if wanted is not None and wanted not in names:
            raise InputError(f"the model has no output {wanted!r}, only {', '.join(names)}")
        return 0 if wanted is None else names.index(wanted)

    def targets(self, output: TensorSpec, samples: int) -> Targets | None:
        truth, origins, source = self._truth, self.origins, "the truth"
        if isinstance(truth, TruthFile):
            truth, source = self._truth.answers(samples, origins), str(self._truth.path)
        elif truth is None:
            if not (origins and all(origin.subfolder for origin in origins)):
                return None
            truth, source = [origin.subfolder for origin in origins], "the input folder"
        answers = np.atleast_1d(as_array(truth))
        files = {file: index for index, file in enumerate(dict.fromkeys(o.file for o in origins))}
        if len(answers) == len(files) != samples:  # one for all the windows or rows of a file
            answers = answers[[files[origin.file] for origin in origins]]
        return targets_for(
            answers, source, output, samples, self._classes or output.classes or None
        )

    def metadata(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Metadata:
        """What a quantized copy of the model should remember of this data."""
        return Metadata({each.name: each.preparation for each in inputs}, {})

    @property
    def class_names(self) -> Sequence[str] | None:
        return self._classes

    @property
    def keeps_state(self) -> bool:
        return self._scoring.keep_state

    def run(self, model: Runner, batch: Batch, output: int, title: str) -> Array:
        """One output's real values, with a row for each sample."""
        rows = []
        for index, sample in enumerate(counting(batch, title, "sample")):
            if not (index and self.keeps_state):
                model.reset()
            rows.append(model.run_batch(Batch(model.inputs, sample))[output].ravel())
        return model.outputs[output].dequantize(np.stack(rows))

    def _arrays(self, specs: Sequence[TensorSpec]) -> list[Array]:
        if self._files:
            return self._files.arrays(specs)
        given = self._given if isinstance(self._given, tuple) else (self._given,)
        return [self._conversion.scaled(as_array(each)) for each in order_inputs(specs, given, {})]

    def _meaning(self, spec: TensorSpec, array: Array) -> Any:
        """Whole numbers are real values if they cannot be codes, yet suit the input's range."""
        if self._conversion.values or spec.scale is None or array.dtype.kind not in "iu":
            return self._conversion.values
        codes, low, high = np.iinfo(spec.dtype), array.min(initial=0), array.max(initial=0)
        least, most = spec.dequantize(np.array([codes.min, codes.max]))
        margin = (most - least) / 2  # as the calibration need not have seen the extremes
        fits = least - margin <= low and high <= most + margin
        return "real" if fits and not codes.min <= low <= high <= codes.max else None

    def _is_codes(self, spec: TensorSpec, array: Array) -> bool:
        meaning = self._meaning(spec, array)
        return meaning == "raw" or (meaning is None and array.dtype.kind != "f")


def _is_path(value: Any) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)
