"""How far a quantized model may be from a reference that computes it in another way."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from tensorkiln.model_file import ModelFile
from tensorkiln.verify.survey import Survey


@dataclass(frozen=True)
class Leeway:
    wording: str
    absolute: float = 0
    relative: float = 0  # to the largest value of the same output and sample


EXACT = Leeway("to float rounding")
# LiteRT quantizes the activations on the fly for such weights, and we do not.
_DYNAMIC_RANGE = Leeway("within the quantization error", relative=0.05)
_ROUNDING = ("QLinear", "QGemm", "QuantizeLinear")  # how such ONNX operators' names start


def leeways(model: ModelFile, weights: str | None = None) -> Iterable[Leeway]:
    """One for each output, if not more."""
    survey = Survey.of(model) if model.format == "tflite" else None
    if not survey and (steps := _one_step_for_each_operator(model)):
        return steps
    # LiteRT's integer kernels round otherwise than TensorFlow Lite Micro's.
    if survey and survey.computes_codes and survey.is_beyond_micro:
        return _leeways_of(survey.output_steps, survey.rounding_operators)
    if weights:
        return itertools.repeat(Leeway(f"within {weights}'s rounding", relative=0.05))
    is_dynamic_range = survey and survey.has_quantized_weights and not survey.computes_codes
    return itertools.repeat(_DYNAMIC_RANGE if is_dynamic_range else EXACT)


def _leeways_of(steps: list[float], operators: int) -> list[Leeway]:
    wording = f"within one step for each of {operators} operators"
    return [Leeway(wording, operators * step) if step else EXACT for step in steps]


def _one_step_for_each_operator(model: ModelFile) -> list[Leeway]:
    import onnx

    graph = model.load_onnx().graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.input and node.input[0] not in constants]
    operators = sum(node.op_type.startswith(_ROUNDING) for node in nodes)
    steps: dict[str, float] = {}  # of each value that comes from codes
    for node in nodes:
        inherited = max(steps.get(name, 0) for name in node.input)
        if node.op_type == "DequantizeLinear" and node.input[1] in constants:
            inherited = float(onnx.numpy_helper.to_array(constants[node.input[1]]).max())
        elif node.op_type.startswith(_ROUNDING):
            inherited = 1
        elif node.op_type in ("ArgMax", "ArgMin"):
            inherited = 0
        steps |= dict.fromkeys(node.output, inherited)
    found = [steps.get(value.name, 0) for value in graph.output] if operators else []
    return _leeways_of(found, operators)
