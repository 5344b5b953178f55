"""Edited copies of a TFLite file."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from tensorkiln.model_editing import tflite_schema as tfl
from tensorkiln.model_editing.editor import Probe
from tensorkiln.model_file import ModelFile
from tensorkiln.tensors import TensorSpec

_BODIES = ("bodySubgraphIndex", "thenSubgraphIndex", "elseSubgraphIndex")


class TfliteEditor:
    def __init__(self, file: ModelFile) -> None:
        self._file, model = file, tfl.load(file)
        graph = model.subgraphs[0]
        self.outputs = graph.outputs
        self.takes_floats = [graph.tensors[i].type == tfl.Type.FLOAT32 for i in graph.inputs]
        self.probes = list(_probes(model))

    def with_outputs(self, tensors: Sequence[Any]) -> ModelFile:
        model = self._editable_copy()
        model.subgraphs[0].outputs = list(tensors)
        return tfl.saved(self._file, model)

    def taken_apart(
        self, fed: Mapping[Probe, TensorSpec], in_float: Collection[Probe] = ()
    ) -> ModelFile:
        model = self._editable_copy()
        graph, results = model.subgraphs[0], {}
        for probe, spec in fed.items():
            tensor = graph.tensors[probe.tensor]
            tensor.shape = list(spec.shape)
            result = _float_like(tensor) if probe in in_float else copy.copy(tensor)
            results[probe.tensor] = tfl.add_tensor(graph, result)
        operators, floats = [], {probe.tensor for probe in in_float}
        for operator in graph.operators:
            if floats.intersection(operator.outputs):
                for place, index in enumerate(operator.inputs):
                    real = tfl.add_tensor(graph, _float_like(graph.tensors[index]))
                    operators.append(tfl.new_operator(model, "DEQUANTIZE", [index], [real]))
                    operator.inputs[place] = real
            operator.outputs = [results.get(index, index) for index in operator.outputs]
            operators.append(operator)
        graph.operators, graph.outputs = operators, list(results.values())
        graph.inputs += results
        return tfl.saved(self._file, model)

    def _editable_copy(self) -> Any:
        """Without the signatures and the offline memory plan, which an edit would make wrong."""
        model = tfl.load(self._file)
        model.signatureDefs = None
        model.metadata = [m for m in model.metadata or [] if m.name != b"OfflineMemoryAllocation"]
        return model


def _float_like(tensor: Any) -> Any:
    return schema.TensorT(tensor.shape, tfl.Type.FLOAT32, name=tensor.name)


def _probes(model: Any) -> Iterator[Probe]:
    graph = model.subgraphs[0]
    varying = {*graph.inputs, *(i for i, tensor in enumerate(graph.tensors) if tensor.isVariable)}
    for index, operator in enumerate(graph.operators):
        kind = tfl.kind(model, operator)
        if varying.isdisjoint(operator.inputs) and kind != "READ_VARIABLE":
            continue
        varying.update(operator.outputs)
        for output in operator.outputs:
            tensor = graph.tensors[output]
            step = float(tfl.scales(tensor).size > 0)
            roundings = int(step) + _inner_roundings(model, operator)
            if kind == "DEQUANTIZE":
                step = float(tfl.scales(graph.tensors[operator.inputs[0]]).max(initial=0))
            layer = f"#{index} {tfl.name(tensor)!r}"
            yield Probe(output, layer, kind, roundings, step, is_boundary=bool(roundings))


def _inner_roundings(model: Any, operator: Any) -> int:
    indices = (getattr(operator.builtinOptions, field, 0) for field in _BODIES)
    return sum(
        any(tfl.scales(body.tensors[output]).size for output in inner.outputs)
        for body in (model.subgraphs[index] for index in indices if index)
        for inner in body.operators
    )
