"""How much of each output a quantized model keeps, channel by channel."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.tensors import Array, TensorSpec

RUINED = 0.1  # the share of a channel's variance beyond which its error must not go
Answers = Sequence[Array]  # real values for each output, with the samples along a new first axis


@dataclass(frozen=True)
class Damage:
    output: str
    lost: float  # a share, which can pass 1
    measure: str = "variance"
    channel: str | None = None  # the worst one, as an index into the output

    def __str__(self) -> str:
        place = f" in its worst channel, {self.channel}" if self.channel else ""
        return (
            f"Output {self.output} keeps {max(1 - self.lost, 0):.2%} of its {self.measure}{place}"
        )


def masked(values: Array) -> Array:
    """Infinities, and the likes of -10,000 and -1e9 that stand for them, far below all else."""
    is_finite = np.isfinite(values)
    is_far = is_finite & (values < -9000)
    rest = np.abs(values[is_finite & ~is_far])
    has_gap = is_far.any() and rest.size > 0 and rest.max() < -values[is_far].max() / 50
    return np.asarray(~is_finite | (is_far & has_gap))


class Fidelity:
    """Compares answers with the float model's. `probabilities` lists the outputs that are such."""

    def __init__(
        self, specs: Sequence[TensorSpec], exact: Answers, probabilities: Collection[int]
    ) -> None:
        self._specs, self._exact, self._probabilities = specs, exact, probabilities

    def damage(self, answers: Answers) -> list[Damage]:
        """For each output, but once for all those that describe the same detections."""
        counts = {spec.counted.output for spec in self._specs if spec.counted}
        found = []
        for place, spec in enumerate(self._specs):
            exact, actual = self._exact[place], answers[place]
            if place in counts:
                found.append(self._of_detections(place, answers))
            elif spec.counted or not exact.size:
                continue
            elif exact.dtype.kind == "f":
                found.append(_of_values(spec.name, exact, actual, place in self._probabilities))
            else:
                found.append(_of_choices(spec.name, exact, actual))
        return found

    def worst(self, answers: Answers) -> float:
        return max((each.lost for each in self.damage(answers)), default=0)

    def _of_detections(self, count: int, answers: Answers) -> Damage:
        """Rows are matched in any order, as two with nearly the same score may swap."""
        group = {
            place: spec.counted
            for place, spec in enumerate(self._specs)
            if spec.counted and spec.counted.output == count
        }

        def tables(outputs: Answers) -> list[Array]:
            parts = []
            for place, counted in group.items():
                rows = np.moveaxis(outputs[place], counted.axis + 1, 1)
                parts.append(rows.reshape(len(rows), rows.shape[1] // counted.rows, -1))
            joined = np.concatenate(parts, axis=2, dtype=np.float64)
            return [rows[: int(n.flat[0])] for rows, n in zip(joined, outputs[count], strict=True)]

        name = ", ".join(self._specs[place].name for place in group)
        return Damage(name, _unmatched(tables(self._exact), tables(answers)), "detections")


def _unmatched(exact: list[Array], actual: list[Array]) -> float:
    """The share of both sides' rows that the other lacks. Each counts as much as its score."""
    rows = np.concatenate(exact)
    if not len(rows):
        return float(any(map(len, actual)))
    is_whole = (rows == np.trunc(rows)).all(axis=0)
    spread = np.maximum(rows.std(axis=0), abs(rows.mean(axis=0)) / 10)
    tolerance = np.where(is_whole, 0.25, RUINED**0.5 * spread)
    falls = np.all([(np.diff(each, axis=0) <= 0).all(axis=0) for each in exact], axis=0)
    scores = np.flatnonzero(falls & ~is_whole & ((rows > 0) & (rows <= 1)).all(axis=0))
    missed = total = 0.0
    for ours, theirs in zip(exact, actual, strict=True):
        is_close = np.asarray((abs(ours[:, None] - theirs) <= tolerance).all(axis=2))
        for side, is_found in ((ours, is_close.any(axis=1)), (theirs, is_close.any(axis=0))):
            weights = side[:, scores[0]] if len(scores) == 1 else np.ones(len(side))
            missed, total = missed + weights[~is_found].sum(), total + weights.sum()
    return float(missed / total)


def _of_choices(name: str, exact: Array, actual: Array) -> Damage:
    """Changed answers count against those that guessing would change, so a rare class matters."""
    shares = np.unique(exact, return_counts=True)[1] / exact.size
    by_guessing = max(1 - float(np.sum(shares**2)), RUINED)
    return Damage(name, float(np.mean(exact != actual)) / by_guessing, "information")


def _of_values(name: str, exact: Array, actual: Array, has_probabilities: bool) -> Damage:
    """No file says which axis holds the channels, so each is tried."""
    is_mask = masked(exact)
    fills = exact[is_mask & np.isfinite(exact)]
    if fills.size and np.ptp(fills) > -1e-6 * fills.max():  # they vary, so they are values
        is_mask = ~np.isfinite(exact)
    values = np.where(is_mask, 0, exact)
    largest = float(abs(values).max()) or 1.0
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.where(is_mask, np.where(actual <= exact / 2, 0, largest), actual - values)
    errors = np.nan_to_num(errors, nan=largest, posinf=largest, neginf=largest)
    found = []
    axes: list[int | None] = [axis for axis in range(1, exact.ndim) if exact.shape[axis] > 1]
    for axis in axes or [None]:
        rows, misses, is_value = (
            each.reshape(1, -1) if axis is None else _by_channel(each, axis)
            for each in (values, errors, ~is_mask)
        )
        counts = np.maximum(is_value.sum(axis=1), 1)
        means = rows.sum(axis=1, dtype=np.float64) / counts
        variances = np.square((rows - means[:, None]) * is_value).sum(axis=1) / counts
        usual = variances.mean() or largest**2 / 100
        # A constant has no variance to keep. It must stay within 3% of its value.
        wanted = np.where(variances > (1e-5 * means) ** 2, variances, means**2 / 100)
        wanted[wanted == 0] = usual
        if has_probabilities:
            wanted = _with_absent_classes(rows, wanted)
        lost = np.square(misses, dtype=np.float64).sum(axis=1) / counts / wanted
        index = [str(lost.argmax()) if each == axis else ":" for each in range(1, exact.ndim)]
        channel = None if axis is None else f"[{', '.join(index)}]"
        found.append(Damage(name, float(lost.max()), channel=channel))
    return max(found, key=lambda each: each.lost)


def _by_channel(array: Array, axis: int) -> Array:
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _with_absent_classes(rows: Array, variances: Array) -> Array:
    """A class that never comes up varies by less than a step, and loses nothing by that.

    It is held to the error of an average class, as is one that always comes up.
    """
    low, middle, high = rows.min(axis=1), np.median(rows, axis=1), rows.max(axis=1)
    is_probability = (low >= 0) & (high <= 1)
    if not (is_probability & (high > 0.5)).any():
        return variances
    is_settled = ((middle < 0.02) & (high < 0.5)) | ((middle > 0.98) & (low > 0.5))
    least = max(float(variances[is_probability].mean()), 0.05**2)
    return np.where(is_probability & is_settled, np.maximum(variances, least), variances)
