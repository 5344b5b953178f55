"""Turns the names of classes and categories into indices, since a device has no strings.

Values between which strings flow share one list of names, in the order in which the file has them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto

from tensorkiln.compiler.importers.onnx.expansions import attributes_of
from tensorkiln.compiler.ir.graph import Origin
from tensorkiln.errors import UnsupportedError
from tensorkiln.tensors import TensorSpec

_MOVES = frozenset(
    """ArrayFeatureExtractor Concat Flatten Gather Identity Reshape Slice Squeeze Transpose
    Unsqueeze""".split()
)
_SCORING = ("LinearClassifier", "TreeEnsembleClassifier")  # which give one score for each class
# The attributes that hold strings, with their names once they hold numbers.
_OF_INPUT = {"cats_strings": "cats_int64s", "keys_strings": "keys_int64s", "keys_tensor": ""}
_OF_OUTPUT = {
    "classlabels_strings": "classlabels_ints",
    "values_strings": "values_int64s",
    "values_tensor": "",
    "default_string": "default_int64",
    "default_tensor": "",
    "value": "",
}
_UNSUPPORTED = "it computes on strings, which can only be classes and categories"


class Names:
    """Its constructor rewrites the graph in place."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._groups: dict[str, set[str]] = {}  # the values that share each one's names
        self._mentions: list[tuple[str, Sequence[bytes]]] = []
        self._columns: dict[str, tuple[str, ...]] = {}  # of scores
        inputs = [v for v in graph.input if v.type.tensor_type.elem_type == TensorProto.STRING]
        constants = [each for each in graph.initializer if each.data_type == TensorProto.STRING]
        for value in inputs:
            self._mention(value.name, [])
        for tensor in constants:
            self._mention(tensor.name, list(tensor.string_data))
        misfits = [(index, node) for index, node in enumerate(graph.node) if not self._follow(node)]
        if misfits := [(i, n) for i, n in misfits if any(map(self._names, n.input))]:
            origins = (Origin(i, n.op_type, n.name or n.output[0]) for i, n in misfits)
            raise UnsupportedError.listing([(str(origin), _UNSUPPORTED) for origin in origins])
        for value in inputs:
            if self._names(value.name):
                value.type.tensor_type.elem_type = TensorProto.INT64
        for tensor in constants:
            self._number_tensor(tensor, tensor.name)
        for node in graph.node:
            self._number_attributes(node)

    def described(self, spec: TensorSpec) -> TensorSpec:
        if columns := self._columns.get(spec.name):
            return replace(spec, classes=columns) if spec.shape[-1:] == (len(columns),) else spec
        return replace(spec, classes=tuple(map(_text, self._names(spec.name))))

    def _follow(self, node: onnx.NodeProto) -> bool:
        """Returns whether the node can do with indices for the strings that it takes."""
        self._follow_columns(node)
        if node.op_type == "LabelEncoder":
            _state_default(node)
        mentioned = []
        for attribute, value in _with_strings(node):
            self._mention(value, _strings(attribute))
            mentioned.append(value)
        given = [name for name in node.input if name in self._groups]
        if given and node.op_type == "Cast" and attributes_of(node)["to"] == TensorProto.STRING:
            node.op_type = "Identity"
            del node.attribute[:]
        if given and node.op_type in _MOVES:
            group = set(node.output).union(*(self._groups[name] for name in given))
            self._groups |= dict.fromkeys(group, group)
            return True
        return set(given) <= set(mentioned)

    def _follow_columns(self, node: onnx.NodeProto) -> None:
        if node.op_type in (*_SCORING, "ZipMap"):
            lists = (a for a in node.attribute if a.name.startswith("classlabels"))
            names = [name for a in lists for name in (*map(_text, a.strings), *map(str, a.ints))]
            self._columns[node.output[-1]] = tuple(names)
        elif node.op_type in ("Cast", "Identity", "Normalizer") and node.input[0] in self._columns:
            self._columns[node.output[0]] = self._columns[node.input[0]]

    def _mention(self, value: str, strings: Sequence[bytes]) -> None:
        self._groups.setdefault(value, {value})
        self._mentions.append((value, strings))

    def _names(self, value: str) -> dict[bytes, int]:
        group = self._groups.get(value, set())
        names = (name for each, strings in self._mentions if each in group for name in strings)
        return {name: index for index, name in enumerate(dict.fromkeys(names))}

    def _number_tensor(self, tensor: TensorProto, value: str) -> None:
        numbers = np.array(list(map(self._names(value).get, tensor.string_data)), np.int64)
        tensor.CopyFrom(onnx.numpy_helper.from_array(numbers.reshape(tensor.dims), tensor.name))

    def _number_attributes(self, node: onnx.NodeProto) -> None:
        for attribute, value in _with_strings(node):
            if attribute.HasField("t"):
                self._number_tensor(attribute.t, value)
                continue
            name = (_OF_INPUT | _OF_OUTPUT)[attribute.name]
            if node.op_type == "TreeEnsembleClassifier":
                name = "classlabels_int64s"
            numbers = list(map(self._names(value).get, _strings(attribute)))
            attribute.CopyFrom(
                onnx.helper.make_attribute(name, numbers if attribute.strings else numbers[0])
            )


def _state_default(encoder: onnx.NodeProto) -> None:
    """Leaves it only the default that suits its values, spelled out if it is a name."""
    names = [attribute.name for attribute in encoder.attribute]
    gives_names = "values_strings" in names
    if (unsuited := "default_int64" if gives_names else "default_string") in names:
        del encoder.attribute[names.index(unsuited)]
    if gives_names and {"default_string", "default_tensor"}.isdisjoint(names):
        encoder.attribute.append(onnx.helper.make_attribute("default_string", "_Unused"))


def _with_strings(node: onnx.NodeProto) -> Iterator[tuple[onnx.AttributeProto, str]]:
    """Each such attribute, with the value that it names the contents of. A default comes last."""
    for attribute in sorted(node.attribute, key=lambda each: each.name.startswith("default")):
        if (
            node.op_type != "ZipMap"
            and attribute.name in _OF_INPUT | _OF_OUTPUT
            and _strings(attribute)
        ):
            yield attribute, (node.input if attribute.name in _OF_INPUT else node.output)[0]


def _strings(attribute: onnx.AttributeProto) -> list[bytes]:
    is_single = attribute.type == onnx.AttributeProto.STRING
    return [attribute.s] if is_single else [*attribute.strings, *attribute.t.string_data]


def _text(name: bytes) -> str:
    return name.decode(errors="replace")
