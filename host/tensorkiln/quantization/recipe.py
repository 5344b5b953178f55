"""How precisely each layer is to be kept, and what a quantizer must be able to do."""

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
_END = 33  # in place of the bits of an input or output, which takes whatever type suits


class Quantizer(Protocol):
    """One of the field's quantizers, calibrated for a model."""

    prepared: ModelFile  # still in float, and in the form that quantizes best
    flow: Flow

    def quantize(self, recipe: Recipe) -> ModelFile: ...

    def left_in_float(self, quantized: ModelFile) -> list[Layer]: ...

    def start(self, model: ModelFile) -> Callable[[list[Array]], list[Array]]:
        """The format's own runtime, on real values. It is ready much sooner than compiled code."""

    def probe(self, samples: Iterable[Sample]) -> Iterator[dict[str, Array]]:
        """For each sample, the float tensors that the prepared model computes."""


def without_bottlenecks(flow: Flow, recipe: Recipe) -> dict[Layer, Precision]:
    """A layer that only moves values must not round them more than both of its sides do."""
    bits = {step: recipe.get(step, FLOAT).activation_bits for step in flow.steps}
    movers = {s for s in flow.layers if s.only_moves and flow.floats.intersection(s.reads)}
    given = dict.fromkeys(flow.inputs, _END)
    for step in flow.steps:
        passed = [given.get(name, 0) for name in step.reads if name in flow.floats]
        given |= dict.fromkeys(step.writes, max([bits[step], *(passed if step in movers else ())]))
    taken, result = dict.fromkeys(flow.outputs, _END), dict(recipe)
    for step in reversed(flow.steps):
        needed = bits[step]
        if step in movers:
            needed = max(needed, *(taken.get(name, 0) for name in step.writes))
            if bits[step] < (both := min(needed, given[step.writes[0]])) < _END:
                result[step] = FLOAT if both > 16 else Precision(both, recipe[step].weight_bits)
        taken |= {name: max(needed, taken.get(name, 0)) for name in step.reads}
    return result


def least_weight_range(bias: Array, low: float, high: float, precision: Precision) -> Array:
    """How far each filter's codes must reach, so that its bias fills only half of 32 bits.

    A bias is counted in steps of the input's scale times the weights'. `low` and `high` are the
    input's range.
    """
    span = max(max(high, 0) - min(low, 0), 1e-9)
    input_scale = span / 2**precision.activation_bits
    weight_scales = abs(bias.astype("f8")) / input_scale / 2**30
    return np.asarray(weight_scales * (2 ** (precision.weight_bits - 1) - 1))
