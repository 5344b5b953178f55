"""What decides a TFLite model's reference, and how closely it must be met."""

from dataclasses import dataclass
from typing import Any, Self

from tensorkiln.model_file import ModelFile


@dataclass(frozen=True)
class Survey:
    computes_codes: bool
    has_quantized_weights: bool
    is_beyond_micro: bool  # which never resizes a tensor, and lacks some integer operators
    rounding_operators: int
    output_steps: list[float]  # in each output's own unit, or 0 if it never was a code

    @classmethod
    def of(cls, model: ModelFile) -> Self:
        import tflite

        root = tflite.Model.GetRootAs(model.data)
        graph = root.Subgraphs(0)
        tensors = list(map(graph.Tensors, range(graph.TensorsLength())))
        scales = list(map(_scale, tensors))
        is_constant = {
            bool(root.Buffers(tensor.Buffer()).DataLength())
            for tensor, scale in zip(tensors, scales, strict=True)
            if scale and tensor.Type() != tflite.TensorType.FLOAT32
        }
        operators = [graph.Operators(index) for index in range(graph.OperatorsLength())]
        makers = {op.Outputs(0): op for op in operators if op.OutputsLength()}
        sources = {index: op.Inputs(0) for index, op in makers.items() if op.InputsLength()}
        return cls(
            False in is_constant,
            True in is_constant,
            any(
                _lacks(root.OperatorCodes(op.OpcodeIndex()), tensors[i]) for i, op in makers.items()
            ),
            sum(bool(scales[index]) for index in makers),
            [
                1 if scales[i] else scales[sources.get(i, i)]
                for i in graph.OutputsAsNumpy().tolist()
            ],
        )


def _scale(tensor: Any) -> float:
    quantization = tensor.Quantization()
    return float(quantization.Scale(0)) if quantization and quantization.ScaleLength() else 0


def _lacks(code: Any, result: Any) -> bool:
    """Whether TensorFlow Lite Micro cannot run such an operator."""
    import tflite

    kind, kinds = max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), tflite.BuiltinOperator
    if kind in (kinds.EXP, kinds.GELU, kinds.LOG, kinds.REDUCE_PROD):
        return bool(result.Type() != tflite.TensorType.FLOAT32)
    if kind in (kinds.REDUCE_MAX, kinds.REDUCE_MIN):
        return bool(result.Type() == tflite.TensorType.INT16)
    is_open = result.ShapeSignatureLength() and result.ShapeSignatureAsNumpy().min() < 0
    return bool(kind in (kinds.FILL, kinds.SPACE_TO_BATCH_ND) and is_open)
