"""Quantizes the operators that have integer kernels in TFLite, but that its quantizer skips."""

import copy
from collections import Counter
from collections.abc import Collection
from typing import Any

from tensorkiln.model_editing import tflite_schema as tfl

_RESCALING = {"LEAKY_RELU": (tfl.Type.INT8, tfl.Type.INT16), "ELU": (tfl.Type.INT8,)}
# These only choose among values, so their result keeps the scale of their input.
_SELECTING = ("DEPTH_TO_SPACE", "EXPAND_DIMS", "REDUCE_MAX", "RELU6", "SQUEEZE", "TILE")


def remove_float_islands(model: Any, kept: Collection[str]) -> None:
    """An island is one operator with its own DEQUANTIZE before it, and only QUANTIZE after.

    An operator stays in float if its result's name is in `kept`.
    """
    graph = model.subgraphs[0]
    readers = Counter([*graph.outputs, *(i for each in graph.operators for i in each.inputs)])
    entries = {o.outputs[0]: o for o in graph.operators if tfl.kind(model, o) == "DEQUANTIZE"}
    exits = [each for each in graph.operators if tfl.kind(model, each) == "QUANTIZE"]
    for operator in list(graph.operators):
        kind = tfl.kind(model, operator)
        if kind not in (*_RESCALING, *_SELECTING):
            continue
        source, result = operator.inputs[0], operator.outputs[0]
        quantizers = [each for each in exits if each.inputs[0] == result]
        is_island = (
            source in entries and readers[source] == 1 and readers[result] == len(quantizers) > 0
        )
        if not is_island or graph.tensors[result].name.decode() in kept:
            continue
        before = entries[source]
        codes = graph.tensors[before.inputs[0]]
        finest = min((graph.tensors[each.outputs[0]] for each in quantizers), key=_scale)
        if codes.type != finest.type or codes.type not in _RESCALING.get(kind, (tfl.Type.INT8,)):
            continue
        graph.operators.remove(before)
        operator.inputs[0], like = before.inputs[0], finest if kind in _RESCALING else codes
        if len(quantizers) == 1 and _scale(like) == _scale(finest):
            operator.outputs = quantizers[0].outputs
            graph.operators.remove(quantizers[0])
        else:  # each QUANTIZE now goes from one scale to another
            graph.tensors[result].type = codes.type
            graph.tensors[result].quantization = copy.copy(like.quantization)


def _scale(tensor: Any) -> tuple[float, int]:
    return tensor.quantization.scale[0], tensor.quantization.zeroPoint[0]
