"""What can be done with a model's file, whichever its format."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tensorkiln.model_file import ModelFile
from tensorkiln.tensors import TensorSpec


@dataclass(frozen=True)
class Probe:
    """A tensor of the main graph that an operator computes from the model's inputs or state."""

    tensor: Any  # its name in ONNX, and its index in TFLite
    layer: str  # the operator, as messages name it
    operator: str
    roundings: int  # how many quantized operators lead to it from the previous such tensors
    step: float  # between two of its values: 1 for codes, their scale once dequantized, or else 0
    is_boundary: bool  # whether what follows would make a whole step of its least error


class Editor(Protocol):
    probes: list[Probe]  # in the order of computing
    outputs: list[Any]  # tensors
    takes_floats: list[bool]  # for each input

    def with_outputs(self, tensors: Sequence[Any]) -> ModelFile: ...

    def taken_apart(
        self, fed: Mapping[Probe, TensorSpec], in_float: Collection[Probe] = ()
    ) -> ModelFile:
        """A copy whose outputs are the probes, and whose layers read them from further inputs.

        So no layer sees another's error. The layers `in_float` give real values, and no codes.
        """
