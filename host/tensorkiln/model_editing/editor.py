"""The interface that the editors of both formats share."""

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
    roundings: int  # quantized operators in its layer: 0 or 1, or more in a loop or a branch
    step: float  # its resolution: 1 if quantized, the scale if dequantized, and else 0
    is_boundary: bool  # whether layer-by-layer checks cut here, as rounding magnifies small errors


class Editor(Protocol):
    probes: list[Probe]  # in execution order
    outputs: list[Any]  # names or indices, like `Probe.tensor`
    takes_floats: list[bool]  # for each input

    def with_outputs(self, tensors: Sequence[Any]) -> ModelFile: ...

    def taken_apart(
        self, fed: Mapping[Probe, TensorSpec], in_float: Collection[Probe] = ()
    ) -> ModelFile:
        """A copy that is cut at each probe in `fed`, so that errors do not pass between layers.

        The probe becomes an output, and its readers read a new input instead. The layers of the
        probes `in_float` dequantize their inputs and compute in float.
        """
