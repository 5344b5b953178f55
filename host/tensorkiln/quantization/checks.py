"""Signs that calibration data will give poor ranges."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.batches import Batch
from tensorkiln.errors import InputError
from tensorkiln.quantization.recipe import Sample
from tensorkiln.tensors import Array, TensorSpec

_MIN_SAMPLES = 50
_MOST_VALUES = 2**22  # input values held in memory for these checks
_SCALED_AS_IN_TRAINING = "Is the data scaled as it was in training? See --scale and --offset."


def check_samples(specs: Sequence[TensorSpec], samples: Batch) -> None:
    if len(samples) < _MIN_SAMPLES:
        _warn(f"{len(samples)} sample(s) are too few to show each layer's range; give 100 or more")
    for place, spec in enumerate(specs):
        if np.dtype(spec.dtype).kind == "f" and spec.count:
            some = samples.take(range(min(len(samples), max(_MOST_VALUES // spec.count, 2))))
            for problem in _problems(np.stack([sample[place].ravel() for sample in some])):
                _warn(f"the data for input {spec.name} {problem}")


def check_finite(specs: Sequence[TensorSpec], sample: Sample, index: int) -> None:
    for spec, array in zip(specs, sample, strict=True):
        if not np.isfinite(array).all():
            raise InputError(f"sample {index} for input {spec.name} holds NaN or infinity")


def check_answers(outputs: Sequence[Array], scored: int) -> None:
    """Checks the float model's outputs. -inf is allowed, as masks produce it."""
    if any(np.isnan(each).any() or np.isposinf(each).any() for each in outputs):
        raise InputError(f"the float model gives NaN or infinity. {_SCALED_AS_IN_TRAINING}")
    scores = outputs[scored].reshape(len(outputs[scored]), -1)
    if len(scores) > 1 and np.allclose(scores, scores[0], rtol=1e-5, atol=1e-7):
        _warn(f"the float model's output is constant over all samples. {_SCALED_AS_IN_TRAINING}")
    elif (
        scores.dtype.kind == "f"
        and len(scores) > 9
        and np.mean(np.isin(scores, (0, 1))) > 0.75
        and (scores.max(axis=1) == 1).any()
    ):
        _warn(f"the float model's output is saturated at 0 and 1. {_SCALED_AS_IN_TRAINING}")


def _problems(rows: Array) -> Iterator[str]:
    low, high = rows.min(), rows.max()
    if len(rows) > 1 and (rows == rows[0]).all():
        yield "is constant: every sample is the same"
    elif low == high:
        yield f"is constant: every value is {low:g}"
    else:
        # Many values at the minimum alone are normal: a background, or silence.
        at_low, at_high = np.mean(rows == low), np.mean(rows == high)
        if rows.size >= 100 and (at_high > 0.25 or min(at_low, at_high) > 0.12):
            yield (
                f"looks saturated: {at_low:.0%} of it is at its least value, {low:g}, and "
                f"{at_high:.0%} at its greatest, {high:g}"
            )
        bottom, top = np.quantile(rows, [0.001, 0.999])
        if 0 < top - bottom < (high - low) / 16:
            yield (
                f"has outliers: nearly all of it lies from {bottom:.4g} to {top:.4g}, but its "
                f"codes must reach from {low:.4g} to {high:.4g}"
            )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
