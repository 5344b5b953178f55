"""TVM's TFLite importer. It has no public way to convert one operator, so this uses internals."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import relax
from tvm.relax.frontend.tflite.tflite_frontend import ExprTable, OperatorConverter

from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Expr, Tensor, refusing, require
from tensorkiln.compiler.tvm_adapter.bridge import emit
from tensorkiln.compiler.tvm_adapter.schema_alias import schema_aliased


@schema_aliased()
def convert(
    builder: Builder,
    model: Any,
    subgraph: Any,
    operator: Any,
    kind: str,
    inputs: Mapping[int, Tensor],
    computed: Sequence[int],
) -> Any:
    """Takes the flatbuffer's tables, in which each tensor must be named after its index.

    `inputs` are by index too. TVM reads from the file those that are not among `computed`.
    """

    def compute(*values: Expr) -> Expr:
        known = ExprTable()
        known.exprs = _Values(dict(zip(inputs, values, strict=True)))
        known.exprs.update({name: known.exprs[name] for name in map(str, computed)})
        with refusing():
            converter = OperatorConverter(model, subgraph, known, relax.BlockBuilder.current())
            require(kind in converter.convert_map, "the operator is not supported")
            return converter.convert_map[kind](op=operator)

    return emit(builder, compute, *inputs.values())


class _Values(dict[str, Expr]):
    """Many of TVM's converters take for granted that an input is computed, not a constant."""

    def __init__(self, by_index: dict[int, Expr]) -> None:
        self._by_index = by_index

    def __missing__(self, name: str) -> Expr:
        return self._by_index[int(name)]
