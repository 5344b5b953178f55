"""What labels mean for a model's output: classes, or values to come close to."""

import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.tensors import Array, TensorSpec

_MOST_CLASSES = 4096  # of a model whose output is a class's number, and so does not tell


@dataclass(frozen=True)
class Targets:
    values: Array  # a class for each sample, or a row of real values
    classes: list[str] | None  # their names; None for regression


def gives_class_number(output: TensorSpec) -> bool:
    return output.count == 1 and output.scale is None and np.dtype(output.dtype).kind != "f"


def chosen_classes(output: TensorSpec, scores: Array) -> Array:
    """A lone score is for class 1: a probability if all lie within 0 and 1, and else a logit."""
    if gives_class_number(output):
        return scores[:, 0].astype(np.int64)
    if output.count > 1:
        return np.asarray(scores.argmax(axis=1))
    is_probability = scores.min() >= 0 and scores.max() <= 1.01  # a last step may overshoot
    return np.asarray(scores[:, 0] > (0.5 if is_probability else 0), np.int64)


def targets_for(
    answers: Array, source: str, output: TensorSpec, samples: int, names: Sequence[str] | None
) -> Targets:
    """`names` are the classes in the model's order, if the user gave them."""
    count = None if gives_class_number(output) else max(output.count, 2)
    if names is not None and count not in (None, len(names)):
        raise InputError(
            f"--labels names {len(names):,} classes, but output {output} has {count:,}"
        )
    if answers.dtype.kind in "OS":
        answers = (
            np.char.decode(answers) if answers.dtype.kind == "S" else np.array(answers.tolist())
        )
    if answers.dtype.kind not in "Ubiuf":
        raise InputError(f"{source} must hold numbers or names, not {answers.dtype}")
    if (
        answers.dtype.kind == "U"
        and len(answers) == samples + 1
        and answers[0, ...] not in answers[1:]
    ):
        answers = answers[1:] if len(np.unique(answers[1:])) == count else answers  # a header
    rows = _rows(answers, source, output, samples)
    if rows.dtype.kind == "U" and rows.shape[1] == 1:
        if np.char.isdecimal(rows).all() and not (names is not None and np.isin(rows, names).all()):
            return _numbered(rows[:, 0].astype(np.int64), source, output, count, names)
        return _named(rows[:, 0].tolist(), source, output, count, names)
    if rows.dtype.kind == "U":
        raise InputError(
            f"{source} has {rows.shape[1]} columns; head that of the labels with `label`"
        )
    if not np.isfinite(rows).all():
        raise InputError(
            f"{source} has no number for sample {np.argwhere(~np.isfinite(rows))[0, 0]}"
        )
    is_binary = np.isin(rows, (0, 1)).all()
    if rows.shape[1] == count and is_binary and (rows.sum(axis=1) == 1).all():
        return _numbered(rows.argmax(axis=1), source, output, count, names)
    if rows.dtype.kind == "f" and rows.shape[1] == output.count and count:
        if is_binary and output.count == 1:
            message = (
                f"{source} holds floats, which mean regression; for two classes, give integers"
            )
            warnings.warn(message, stacklevel=2)
        return Targets(rows.astype(np.float64), None)
    if rows.shape[1] == 1 and np.array_equal(rows, np.trunc(rows)):
        return _numbered(rows[:, 0].astype(np.int64), source, output, count, names)
    raise InputError(
        f"{source} has {rows.shape[1]:,} {rows.dtype} value(s) for each sample, but output "
        f"{output} needs a class's number or name, a one-hot row, or {output.count:,} float(s) "
        "for regression"
    )


def _rows(answers: Array, source: str, output: TensorSpec, samples: int) -> Array:
    is_flat = answers.size == samples and samples in answers.shape
    if len(answers) == samples or is_flat or (samples, answers.size) == (1, output.count):
        return answers.reshape(samples, answers.size // samples)
    hint = (
        ". If its first line is a header, make that `label`" if len(answers) == samples + 1 else ""
    )
    raise InputError(
        f"{source} has {len(answers):,} labels, but there are {samples:,} samples{hint}"
    )


def _numbered(
    numbers: Array, source: str, output: TensorSpec, count: int | None, names: Sequence[str] | None
) -> Targets:
    limit = count or (len(names) if names is not None else _MOST_CLASSES)
    if outside := np.flatnonzero((numbers < 0) | (numbers >= limit)).tolist():
        hint = ""
        if output.count == 1 and count:
            hint = ". For regression, give the targets as floats"
        elif (numbers.min(), numbers.max()) == (1, limit):
            hint = ". They seem to count from 1"
        raise InputError(
            f"{source} has the label {numbers[outside[0]]} for sample {outside[0]}, out of range "
            f"for output {output}, whose classes go from 0 to {limit - 1}{hint}"
        )
    numerals = map(str, range(count or numbers.max() + 1))
    return Targets(numbers, list(numerals if names is None else names))


def _named(
    labels: list[str],
    source: str,
    output: TensorSpec,
    count: int | None,
    names: Sequence[str] | None,
) -> Targets:
    """Unless the user says otherwise, in alphabetical order, as Keras and torchvision have them."""
    composed = partial(unicodedata.normalize, "NFC")  # a Mac's folder names have accents apart
    labels = list(map(composed, labels))
    classes = sorted(set(labels)) if names is None else list(map(composed, names))
    if count and len(classes) != count:
        shown = ", ".join(classes[:12]) + (", …" if len(classes) > 12 else "")
        raise InputError(
            f"{source} has {len(classes):,} classes ({shown}), but output {output} has {count:,}. "
            "Give --labels FILE, with all of the model's classes in its order, one on each line."
        )
    numbers = {name: index for index, name in enumerate(classes)}
    if unknown := sorted(set(labels) - numbers.keys()):
        raise InputError(f"{source} has the class {unknown[0]!r}, which --labels does not name")
    return Targets(np.array([numbers[label] for label in labels]), classes)
