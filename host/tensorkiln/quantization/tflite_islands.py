"""Puts on codes the operators that TFLite has in integers, but that its quantizer does not know."""

import copy
from collections import Counter
from collections.abc import Collection
from typing import Any

from tensorkiln.edits import tflite_schema as tfl

_RESCALING = {"LEAKY_RELU": (tfl.Type.INT8, tfl.Type.INT16), "ELU": (tfl.Type.INT8,)}
# These only choose among values, so their result keeps the scale of their input.
_SELECTING = ("DEPTH_TO_SPACE", "EXPAND_DIMS", "REDUCE_MAX", "RELU6", "SQUEEZE", "TILE")


def remove_float_islands(model: Any, kept: Collection[str]) -> None:
    """An island is one operator between a DEQUANTIZE and a QUANTIZE that serve it alone.

    Those whose results have a `kept` name stay.
    """
    graph = model.subgraphs[0]
    readers = Counter([*graph.outputs, *(i for each in graph.operators for i in each.inputs)])
    entries = {o.outputs[0]: o for o in graph.operators if tfl.kind(model, o) == "DEQUANTIZE"}
    exits = {o.inputs[0]: o for o in graph.operators if tfl.kind(model, o) == "QUANTIZE"}
    for operator in list(graph.operators):
        kind = tfl.kind(model, operator)
        if kind not in (*_RESCALING, *_SELECTING):
            continue
        source, result = operator.inputs[0], operator.outputs[0]
        if not (source in entries and result in exits and readers[source] == readers[result] == 1):
            continue
        if graph.tensors[result].name.decode() in kept:
            continue
        before, after = entries[source], exits[result]
        codes, wanted = graph.tensors[before.inputs[0]], graph.tensors[after.outputs[0]]
        if codes.type != wanted.type or codes.type not in _RESCALING.get(kind, (tfl.Type.INT8,)):
            continue
        operator.inputs[0] = before.inputs[0]
        graph.operators.remove(before)
        if kind in _RESCALING or _scale(codes) == _scale(wanted):
            operator.outputs = after.outputs
            graph.operators.remove(after)
        else:  # the QUANTIZE now goes from one scale to another
            graph.tensors[result].type = codes.type
            graph.tensors[result].quantization = copy.copy(codes.quantization)


def _scale(tensor: Any) -> tuple[float, int]:
    return tensor.quantization.scale[0], tensor.quantization.zeroPoint[0]
