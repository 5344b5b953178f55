"""TVM's ONNX importer. It has no public way to convert one node, so this uses its internals."""

from collections.abc import Mapping
from typing import Any

import onnx
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Expr, refusing, require
from tensorkiln.compiler.tvm_adapter.bridge import emit

_CONVERTERS = onnx_frontend._get_convert_map()
OPERATORS = frozenset(_CONVERTERS)
# These repeat what the inputs say, or matter only in training or for float8.
_REDUNDANT = {"kernel_shape", "momentum", "num_outputs", "ratio", "saturate", "seed", "is_test"}


def convert(
    builder: Builder,
    node: onnx.NodeProto,
    settings: Mapping[str, Any],
    inputs: list[Any],
    opset: int,
) -> Any:
    """`settings` are the values of the node's attributes."""
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()}
    named = {"tvm_custom": {"name": node.name, "num_outputs": len(node.output)}}
    attributes, converter = _WatchedAttributes(given | named), _CONVERTERS[node.op_type]

    def compute(*values: Expr) -> Expr:
        scope = relax.BlockBuilder.current()
        operands = [relax.Tuple(each) if isinstance(each, list) else each for each in values]
        # TVM knows no extremes of bool, so those are found among bytes.
        on_truths = node.op_type in ("ReduceMax", "ReduceMin") and inputs[0].dtype == "bool"
        if on_truths:
            operands[0] = scope.emit(relax.op.astype(operands[0], "uint8"))
        arguments = onnx_frontend.onnx_input(
            [each if each is None else scope.normalize(each) for each in operands]
        )
        with refusing():
            result = converter.get_converter(opset)(scope, arguments, attributes, [{}, {}])
        if node.op_type == "OneHot":  # TVM widens its values to 64 bits
            return relax.op.astype(result, inputs[2].dtype)
        return relax.op.astype(result, "bool") if on_truths else result

    result = emit(builder, compute, *inputs)
    attributes.check_all_read(node, opset)
    return result


class _WatchedAttributes(dict[str, Any]):
    """Remembers which attributes the importer looked at. It passes over others in silence."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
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
