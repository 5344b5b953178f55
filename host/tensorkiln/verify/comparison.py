"""Runs both sides on the same inputs, and measures how far apart they are."""

import importlib.util
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.batches import Batch
from tensorkiln.errors import MissingToolError, ModelError
from tensorkiln.model_file import ModelFile
from tensorkiln.rpc.device import Device
from tensorkiln.support.tools import run_tool
from tensorkiln.tensors import Array
from tensorkiln.verify.leeway import EXACT, Leeway, leeways

# Float rounding: sums that cancel leave errors in proportion to their terms, not to their result,
# so the tolerance is a share of the largest value in the same output of the same sample.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-4, 1e-6


@dataclass(frozen=True)
class Comparison:
    """One output, over all samples."""

    name: str
    agreement: str  # what was asked of it
    values: int
    differing: int
    largest_difference: float
    distinct_answers: int  # a model that always says the same has shown little
    first_difference: str | None

    @classmethod
    def of(cls, name: str, actual: Array, expected: Array, leeway: Leeway = EXACT) -> "Comparison":
        """Both have a sample in each row."""
        is_exact = actual.dtype.kind != "f" and not leeway.absolute
        got, wanted = actual.astype(np.float64), expected.astype(np.float64)
        is_same = (actual == expected) | (np.isnan(got) & np.isnan(wanted))
        with np.errstate(invalid="ignore"):
            distance = np.where(is_same, 0, np.nan_to_num(np.abs(got - wanted), nan=np.inf))
        peak = np.abs(wanted).max(axis=1, keepdims=True, initial=0, where=np.isfinite(wanted))
        tolerance = (
            ABSOLUTE_TOLERANCE + leeway.absolute + max(RELATIVE_TOLERANCE, leeway.relative) * peak
        )
        wrong = np.argwhere(~is_same if is_exact else distance > tolerance)
        first = None
        if len(wrong):
            at = tuple(wrong[0])
            first = f"sample {at[0]}, element {at[1]}: got {actual[at]}, expected {expected[at]}"
        distinct = len({row.tobytes() for row in expected})
        largest = float(distance.max(initial=0))
        return cls(
            name,
            "bit for bit" if is_exact else leeway.wording,
            actual.size,
            len(wrong),
            largest,
            distinct,
            first,
        )

    def __str__(self) -> str:
        largest = f"largest difference {self.largest_difference:.3g}"
        if self.differing:
            counts = f"{self.differing:,} of {self.values:,} values differ"
            return f"{self.name}: {counts}, {largest}; first at {self.first_difference}"
        agreement = f"{self.agreement} ({largest})" if self.largest_difference else self.agreement
        distinct = f"{self.distinct_answers} distinct answer(s)"
        return f"{self.name}: {self.values:,} values agree {agreement}; {distinct}"


@dataclass(frozen=True)
class Verdict:
    reference: str
    samples: int
    outputs: list[Comparison]

    @property
    def agrees(self) -> bool:
        return not any(output.differing for output in self.outputs)

    def __str__(self) -> str:
        relation = "agrees with" if self.agrees else "DIFFERS from"
        head = f"The device {relation} {self.reference} on {self.samples} sample(s)."
        return "\n  ".join([head, *map(str, self.outputs)])


def verify(
    device: Device, model: ModelFile, batch: Batch, weights: str | None = None, **options: Any
) -> Verdict:
    """Both sides start from the initial state. The keywords are the build's compile options."""
    reference, expected = _run_reference(model, batch)
    device.reset()
    actual = device.run_batch(batch)

    def rows(values: Array) -> Array:
        return values.reshape(len(batch), values.size // len(batch))

    outputs = [
        Comparison.of(spec.name, rows(got), rows(wanted), leeway)
        for spec, got, wanted, leeway in zip(
            device.outputs, actual, expected, leeways(model, weights), strict=False
        )
    ]
    return Verdict(reference, len(batch), outputs)


def _run_reference(model: ModelFile, batch: Batch) -> tuple[str, list[Array]]:
    """In a process of its own, because the runtimes abort on models that they dislike."""
    from tensorkiln.verify import runtimes

    name = runtimes.reference_for(model)
    if not importlib.util.find_spec(runtimes.RUNTIMES[name][0]):
        raise MissingToolError(
            f"{name} is not installed. It is in the extra `verify`: run `pip install '.[verify]'` "
            "in Tensorkiln's folder."
        )
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), *map(np.stack, zip(*batch, strict=True)))
        program = [sys.executable, "-P", "-m", runtimes.__name__]
        try:
            run_tool([*program, name, model.path.resolve(), folder, str(len(batch))], ModelError)
        except ModelError as error:
            reason = error.log.strip().rpartition("\n")[2] or "it crashed"
            raise ModelError(f"{name} cannot run {model.path}: {reason}") from None
        with np.load(Path(folder, "outputs.npz")) as archive:
            return name, list(archive.values())
