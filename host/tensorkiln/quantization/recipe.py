"""How precisely each layer is to be kept, and what a quantizer must be able to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tensorkiln.model_file import ModelFile
from tensorkiln.tensors import Array

SIGNATURE = "Quantized by Tensorkiln"  # in the file, so that only our own are overwritten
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


@dataclass(frozen=True)
class Layer:
    key: str  # by which its quantizer knows it
    title: str
    has_weights: bool


Recipe = Mapping[Layer, Precision]


class Quantizer(Protocol):
    """One of the field's quantizers, calibrated for a model."""

    prepared: ModelFile  # still in float, and in the form that quantizes best
    layers: list[Layer]

    def quantize(self, recipe: Recipe) -> ModelFile: ...

    def left_in_float(self, quantized: ModelFile) -> list[Layer]: ...

    def start(self, model: ModelFile) -> Callable[[list[Array]], list[Array]]:
        """The format's own runtime, on real values. It is ready much sooner than compiled code."""
