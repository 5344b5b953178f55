"""Drives ai-edge-quantizer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_quantizer import calibrator, qtyping, quantizer, recipe_manager
from ai_edge_quantizer.utils import qsv_utils

from tensorkiln.edits import tflite_schema as tfl
from tensorkiln.model_file import ModelFile
from tensorkiln.quantization.recipe import FLOAT, Layer, Precision, Recipe, Sample
from tensorkiln.quantization.tflite_islands import remove_float_islands
from tensorkiln.quantization.tflite_preparation import FILTER_AXES, prepare
from tensorkiln.tensors import Array, TensorSpec

_Operation = qtyping.TFLOperationName
_WEIGHTED = (*FILTER_AXES, "TRANSPOSE_CONV", "BATCH_MATMUL")


def is_quantized(file: ModelFile) -> bool:
    return any(tfl.scales(t).any() for graph in tfl.load(file).subgraphs for t in graph.tensors)


class TfliteQuantizer:
    def __init__(self, file: ModelFile, samples: Sequence[Sample]) -> None:
        self._model = model = tfl.load(file)
        self._shapes = [array.shape for array in samples[0]]
        prepare(model)
        self.prepared, self.layers = tfl.saved(file, model), _float_layers(model)
        (signature,), everything = model.signatureDefs, recipe_manager.RecipeManager()
        _add(everything, ".*", Precision(8, 8))
        places = {
            each.name.decode(): model.subgraphs[0].inputs.index(each.tensorIndex)
            for each in signature.inputs
        }
        data = [
            {name: sample[place].copy() for name, place in places.items()} for sample in samples
        ]
        # Its default is a moving average, which forgets all but the last few dozen samples.
        ranges = calibrator.Calibrator(
            _for_calibration(self.prepared), 1, qsv_update_func=qsv_utils.min_max_update
        )
        ranges.calibrate({signature.signatureKey.decode(): data}, everything)
        self._ranges = ranges.get_model_qsvs()

    def quantize(self, recipe: Recipe) -> ModelFile:
        rules, graph = recipe_manager.RecipeManager(), self._model.subgraphs[0]
        for layer, precision in recipe.items():
            if precision != FLOAT:
                _add(rules, f"^{re.escape(layer.key)};", precision)
        # An end takes the type of the layers at it, so that nothing is converted there.
        by_key = {layer.key: precision for layer, precision in recipe.items()}
        makers = [each for each in graph.operators if each.outputs]
        for operation, ends in ((_Operation.INPUT, "inputs"), (_Operation.OUTPUT, "outputs")):
            neighbours = (o for o in makers if set(getattr(o, ends)) & set(getattr(graph, ends)))
            found = {
                by_key.get(graph.tensors[o.outputs[0]].name.decode(), FLOAT) for o in neighbours
            }
            if bits := max((each.activation_bits for each in found - {FLOAT}), default=0):
                first = graph.tensors[getattr(graph, ends)[0]].name.decode()
                rules.add_static_config(f"^{re.escape(first)};", operation, bits, 8)
        tool = quantizer.Quantizer(bytearray(self.prepared.data), rules.get_quantization_recipe())
        ranges = {name: dict(each) for name, each in self._ranges.items()}  # it alters them
        result = tool.quantize(ranges, enable_progress_bar=False, enable_progress_report=False)
        quantized = tfl.load(replace(self.prepared, data=bytes(result.quantized_model)))
        remove_float_islands(quantized, {key for key in by_key if by_key[key] == FLOAT})
        return tfl.saved(self.prepared, quantized)

    def left_in_float(self, quantized: ModelFile) -> list[Layer]:
        return _float_layers(tfl.load(quantized))

    def start(self, model: ModelFile) -> Callable[[list[Array]], list[Array]]:
        ordinary = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(model_content=model.data, experimental_op_resolver_type=ordinary)
        for details, shape in zip(interpreter.get_input_details(), self._shapes, strict=True):
            interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()
        inputs, outputs = map(
            _specs, (interpreter.get_input_details(), interpreter.get_output_details())
        )

        def infer(sample: list[Array]) -> list[Array]:
            for (index, spec), array in zip(inputs, sample, strict=True):
                interpreter.set_tensor(index, spec.encode(array, "real"))
            interpreter.invoke()
            return [spec.dequantize(interpreter.get_tensor(index)) for index, spec in outputs]

        return infer


def _specs(details: list[dict[str, Any]]) -> list[tuple[int, TensorSpec]]:
    """With the number of each tensor."""
    return [
        (
            each["index"],
            TensorSpec(
                each["name"],
                each["dtype"].__name__,
                (),
                each["quantization"][0] or None,
                each["quantization"][1],
            ),
        )
        for each in details
    ]


def _add(rules: Any, scope: str, precision: Precision) -> None:
    """The last rule that an operator supports wins. Weights have a scale for each channel."""
    for index, weight_bits in enumerate(dict.fromkeys((8, precision.weight_bits))):
        unique = scope + "()" * index  # a second rule for the same scope would replace the first
        rules.add_static_config(
            unique, _Operation.ALL_SUPPORTED, precision.activation_bits, weight_bits
        )


def _float_layers(model: Any) -> list[Layer]:
    """A loop is one, and stays in float: the calibrator would see only its last turn."""
    graph, layers = model.subgraphs[0], []
    for operator in graph.operators:
        kind, results = tfl.kind(model, operator), [graph.tensors[i] for i in operator.outputs]
        if kind != "DEQUANTIZE" and any(each.type == tfl.Type.FLOAT32 for each in results):
            title = f"{kind} {tfl.name(results[0])!r}"
            layers.append(Layer(results[0].name.decode(), title, kind in _WEIGHTED))
    return layers


def _for_calibration(file: ModelFile) -> bytes:
    """The calibrator reads every tensor with a name, but a loop's unread results hold no data."""
    model = tfl.load(file)
    graph = model.subgraphs[0]
    read = {*graph.outputs, *(index for each in graph.operators for index in each.inputs)}
    for loop in (each for each in graph.operators if tfl.kind(model, each) in ("WHILE", "IF")):
        for index in set(loop.outputs) - read:
            graph.tensors[index].name = b""
    return tfl.saved(file, model).data
