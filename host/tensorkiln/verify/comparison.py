"""How far apart two sides' answers are, and how far they may be."""

from dataclasses import dataclass, field

import numpy as np

from tensorkiln.tensors import Array

# Float rounding: sums that cancel leave errors in proportion to their terms, not to their result,
# so the tolerance is a share of the largest value in the same output of the same sample.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-4, 1e-6
_CLEARLY_VARIED = 4  # distinct answers, too many to come from rounding alone

Span = tuple[Array, Array]  # the least and the greatest right value, by sample and element


@dataclass(frozen=True)
class Tolerance:
    wording: str = "to float rounding"
    absolute: float = 0
    relative: float = 0  # to the largest value of the same output and sample
    must_vary: bool = True  # so that it does not excuse a device that ignores its input
    cancellation: float = 0  # added to the rounding of floats, where sums are known to cancel
    span: Span | None = None  # the other tolerances come on top


EXACT = Tolerance()


@dataclass(frozen=True)
class Comparison:
    """One output, over all samples."""

    name: str
    agreement: str  # what was asked of it
    values: int
    differing: int
    largest_difference: float
    distinct_answers: int  # of the reference; a model that always says the same has shown little
    first_difference: str | None
    distinct_on_device: int = 0

    @classmethod
    def of(
        cls, name: str, actual: Array, expected: Array, tolerance: Tolerance = EXACT
    ) -> "Comparison":
        """Both have a leading axis of samples."""
        actual, expected = rows(actual), rows(expected)
        if actual.shape != expected.shape:
            size = f"its size: got {actual.shape[1]:,} values, expected {expected.shape[1]:,}"
            count = max(actual.size, expected.size)
            return cls(name, tolerance.wording, count, count, np.inf, 0, size)
        is_exact = actual.dtype.kind != "f" and not (tolerance.absolute or tolerance.span)
        distance, wanted = distances(actual, expected), expected.astype(np.float64)
        peak = np.abs(wanted).max(axis=1, keepdims=True, initial=0, where=np.isfinite(wanted))
        least = ABSOLUTE_TOLERANCE + tolerance.cancellation
        rounding = (least + RELATIVE_TOLERANCE * peak) * (actual.dtype.kind == "f")
        on_device, distinct = (len({row.tobytes() for row in side}) for side in (actual, expected))
        is_stuck = tolerance.must_vary and on_device == 1 and distinct >= _CLEARLY_VARIED
        allowed = rounding + (0 if is_stuck else tolerance.absolute + tolerance.relative * peak)
        excess = distance
        if tolerance.span and not is_stuck:
            beyond = distances(actual, np.clip(actual, *tolerance.span))
            excess = np.where(np.isnan(actual) | np.isnan(wanted), distance, beyond)
        wrong = np.argwhere(actual != expected if is_exact else excess > allowed)
        first = None
        if len(wrong):
            at = tuple(wrong[0])
            first = f"sample {at[0]}, element {at[1]}: got {actual[at]}, expected {expected[at]}"
        agreement = "bit for bit" if is_exact else tolerance.wording
        largest = float(distance.max(initial=0))
        return cls(name, agreement, actual.size, len(wrong), largest, distinct, first, on_device)

    def __str__(self) -> str:
        largest = f"largest difference {self.largest_difference:.3g}"
        distinct = f"{self.distinct_answers} distinct answer(s)"
        if self.distinct_on_device != self.distinct_answers:
            distinct += f" from the reference and {self.distinct_on_device} from the device"
        if self.differing:
            counts = f"{self.differing:,} of {self.values:,} values differ"
            return f"{self.name}: {counts}, {largest}; first at {self.first_difference}; {distinct}"
        agreement = f"{self.agreement} ({largest})" if self.largest_difference else self.agreement
        return f"{self.name}: {self.values:,} values agree {agreement}; {distinct}"


@dataclass(frozen=True)
class Verdict:
    reference: str
    samples: int
    outputs: list[Comparison]
    notes: list[str] = field(default_factory=list)  # on how it was reached
    first_differing_layer: str | None = None  # if that came to light

    @property
    def agrees(self) -> bool:
        return not any(output.differing for output in self.outputs)

    def __str__(self) -> str:
        relation = "agrees with" if self.agrees else "DIFFERS from"
        head = f"The device {relation} {self.reference} on {self.samples} sample(s)."
        lines = ["\n  ".join([head, *map(str, self.outputs)]), *self.notes]
        if self.first_differing_layer:
            lines.append(f"The first layer that differs is {self.first_differing_layer}.")
        return "\n".join(lines)


def rows(samples: Array) -> Array:
    return samples.reshape(len(samples), samples.size // len(samples))


def distances(actual: Array, expected: Array) -> Array:
    """Two NaNs are alike, and one is infinitely far from any number."""
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    is_same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    with np.errstate(invalid="ignore"):
        return np.where(is_same, 0, np.nan_to_num(np.abs(got - wanted), nan=np.inf))
