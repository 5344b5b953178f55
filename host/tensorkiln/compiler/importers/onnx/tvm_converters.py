"""The one door to TVM's ONNX importer, for the operators that have no converter of ours.

It has no public way to convert one node, so its internals are used here, and nowhere else. What it
would get wrong is refused.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tensorkiln.compiler.importers.onnx.expansions import attributes_of
from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Expr, Tensor, require
from tensorkiln.compiler.ir.relax_bridge import emit

_CONVERTERS = onnx_frontend._get_convert_map()
KNOWN = frozenset(_CONVERTERS) - {
    "AllClassNMS",  # the size of its outputs depends on the data
    "MeanVarianceNormalization",  # it divides by zero on a constant input
}
_GIVE_SEQUENCES = "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SplitToSequence"
_MOST_PIECES = 1000
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# These repeat what the inputs say, or matter only in training or for float8.
_REDUNDANT = {"kernel_shape", "momentum", "num_outputs", "ratio", "saturate", "seed", "is_test"}

Attributes = Mapping[str, Any]
_MISREAD: dict[str, tuple[str, Callable[[Attributes, list[Any]], Any]]] = {
    "AveragePool": (
        "ceil_mode together with count_include_pad",
        lambda attributes, _: attributes.get("ceil_mode") and attributes.get("count_include_pad"),
    ),
    "BatchNormalization": ("training mode", lambda attributes, _: attributes.get("training_mode")),
    "BitShift": ("signed input", lambda _, inputs: inputs[0].dtype.startswith("int")),
    "Dropout": ("training mode", lambda _, inputs: len(inputs) > 2 and _may_be(inputs[2], np.any)),
    "Mod": (
        "fmod=0 on floats",
        lambda attributes, inputs: not attributes.get("fmod") and "float" in inputs[0].dtype,
    ),
    "Pad": (
        "cropping in any mode but constant",
        lambda attributes, inputs: (
            attributes.get("mode", b"constant") != b"constant"
            and len(inputs) > 1
            and _may_be(inputs[1], lambda pads: np.any(pads < 0))
        ),
    ),
    **dict.fromkeys(
        ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare"),
        (
            "noop_with_empty_axes without axes",
            lambda attributes, inputs: (
                attributes.get("noop_with_empty_axes")
                and (len(inputs) < 2 or inputs[1] is None or 0 in inputs[1].shape)
            ),
        ),
    ),
    "RoiAlign": ("mode=max", lambda attributes, _: attributes.get("mode") == b"max"),
}


def check_domain(node: onnx.NodeProto) -> None:
    reason = f"custom operators (here of the domain {node.domain!r}) are not supported"
    require(node.domain in _DOMAINS, reason)


def check_known(node: onnx.NodeProto) -> None:
    check_domain(node)
    require(node.op_type in KNOWN, "the operator is not supported")


def convert_with_tvm(builder: Builder, node: onnx.NodeProto, inputs: list[Any], opset: int) -> Any:
    check_known(node)
    _check_use(node, inputs)
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in attributes_of(node).items()}
    named = {"tvm_custom": {"name": node.name, "num_outputs": len(node.output)}}
    attributes, converter = _WatchedAttributes(given | named), _CONVERTERS[node.op_type]

    def convert(*values: Expr) -> Expr:
        scope = relax.BlockBuilder.current()
        operands = [relax.Tuple(each) if isinstance(each, list) else each for each in values]
        # TVM knows no extremes of bool, so those are found among bytes.
        on_truths = node.op_type in ("ReduceMax", "ReduceMin") and inputs[0].dtype == "bool"
        if on_truths:
            operands[0] = scope.emit(relax.op.astype(operands[0], "uint8"))
        arguments = onnx_frontend.onnx_input(
            [each if each is None else scope.normalize(each) for each in operands]
        )
        result = converter.get_converter(opset)(scope, arguments, attributes, [{}, {}])
        if node.op_type == "OneHot":  # TVM widens its values to 64 bits
            return relax.op.astype(result, inputs[2].dtype)
        return relax.op.astype(result, "bool") if on_truths else result

    result = emit(builder, convert, *inputs)
    attributes.check_all_read(node, opset)
    return [result] if node.op_type in _GIVE_SEQUENCES.split() else result


def _check_use(node: onnx.NodeProto, inputs: list[Any]) -> None:
    what, applies = _MISREAD.get(node.op_type, ("", lambda *_: False))
    require(not applies(attributes_of(node), inputs), f"{what} is not supported")
    if node.op_type == "SplitToSequence":
        length, sizes = inputs[0].shape[attributes_of(node).get("axis", 0)], (*inputs, None)[1]
        size = sizes.known.item() if sizes and not sizes.shape else 1
        pieces = sizes.count if sizes and sizes.shape else length // size
        require(pieces <= _MOST_PIECES, f"it gives more than {_MOST_PIECES:,} pieces")
    if node.op_type.startswith(("Reduce", "Gemm", "MatMul")):
        require(0 not in inputs[0].shape, "reducing an empty tensor is not supported")


class _WatchedAttributes(dict[str, Any]):
    """Remembers which attributes the importer looked at. It passes over others in silence."""

    def __init__(self, attributes: Attributes) -> None:
        super().__init__(attributes)
        self._read = set(_REDUNDANT)

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, /, *default: Any) -> Any:
        self._read.add(name)
        return super().pop(name, *default)

    def check_all_read(self, node: onnx.NodeProto, opset: int) -> None:
        is_standard = onnx.defs.has(node.op_type, opset)
        known = onnx.defs.get_schema(node.op_type, opset).attributes if is_standard else {}
        value = onnx.helper.get_attribute_value
        for attribute in node.attribute:
            default = known[attribute.name].default_value if attribute.name in known else None
            is_default = default and default.type and value(default) == value(attribute)
            is_read = attribute.name in self._read
            require(is_read or is_default, f"its attribute {attribute.name} is not supported")


def _may_be(value: Tensor | None, test: Callable[[Any], Any]) -> bool:
    return value is not None and (value.data is None or bool(test(value.data)))
