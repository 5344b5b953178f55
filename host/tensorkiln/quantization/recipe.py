"""The precision chosen for each layer, and the interface of a quantizer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tensorkiln.model_file import ModelFile
from tensorkiln.quantization.flow import Flow, Layer
from tensorkiln.tensors import Array

Sample = Sequence[Array]  # an array for each input


@dataclass(frozen=True)
class Precision:
    activation_bits: int
    weight_bits: int

    def __str__(self) -> str:
        if self == FLOAT:
            return "float"
        return f"int{self.activation_bits}" + (
            " with 4-bit weights" if self.weight_bits == 4 else ""
        )

    def raised(self) -> "Precision":
        if self.weight_bits < 8:
            return Precision(self.activation_bits, 8)
        return Precision(16, 8) if self.activation_bits < 16 else FLOAT


FLOAT = Precision(32, 32)
Recipe = Mapping[Layer, Precision]
_ANY_BITS = 33  # above all real widths: the model's inputs and outputs can take any type


class Quantizer(Protocol):
    """A third-party quantizer, calibrated for one model."""

    prepared: ModelFile  # still in float, and in the form that quantizes best
    flow: Flow

    def quantize(self, recipe: Recipe) -> ModelFile: ...

    def left_in_float(self, quantized: ModelFile) -> list[Layer]: ...

    def start(self, model: ModelFile) -> Callable[[list[Array]], list[Array]]:
        """Runs a model on real values in its format's runtime, which is quicker than compiling."""

    def probe(self, samples: Iterable[Sample]) -> Iterator[dict[str, Array]]:
        """For each sample, the float tensors that the prepared model computes."""


def without_bottlenecks(flow: Flow, recipe: Recipe) -> dict[Layer, Precision]:
    """Raises each layer that only moves data to the lower of the precisions on its two sides."""
    bits = {step: recipe.get(step, FLOAT).activation_bits for step in flow.steps}
    movers = {s for s in flow.layers if s.only_moves and flow.floats.intersection(s.reads)}
    given = dict.fromkeys(flow.inputs, _ANY_BITS)
    for step in flow.steps:
        passed = [given.get(name, 0) for name in step.reads if name in flow.floats]
        given |= dict.fromkeys(step.writes, max([bits[step], *(passed if step in movers else ())]))
    taken, result = dict.fromkeys(flow.outputs, _ANY_BITS), dict(recipe)
    for step in reversed(flow.steps):
        needed = bits[step]
        if step in movers:
            needed = max(needed, *(taken.get(name, 0) for name in step.writes))
            if bits[step] < (both := min(needed, given[step.writes[0]])) < _ANY_BITS:
                result[step] = FLOAT if both > 16 else Precision(both, recipe[step].weight_bits)
        taken |= {name: max(needed, taken.get(name, 0)) for name in step.reads}
    return result


def least_weight_range(bias: Array, low: float, high: float, precision: Precision) -> Array:
    """The least weight range of each filter that keeps its quantized bias within 2**30.

    That leaves room in int32 for the sum. A bias's scale is the input's times the weights'. `low`
    and `high` are the input's range.
    """
    span = max(max(high, 0) - min(low, 0), 1e-9)
    input_scale = span / 2**precision.activation_bits
    weight_scales = abs(bias.astype("f8")) / input_scale / 2**30
    return np.asarray(weight_scales * (2 ** (precision.weight_bits - 1) - 1))
