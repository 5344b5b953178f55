"""Recognizes how the converter writes one row of a loop's output sequence.

It slices off the rows before and after, whose sizes change with each turn, and joins them around
the new row. That is an update of fixed size.
"""

from dataclasses import replace

import numpy as np
from tvm import relax

from tensorkiln.compiler.importers.tflite.movement import updated
from tensorkiln.compiler.importers.tflite.reader import FileOperator, Subgraph
from tensorkiln.compiler.importers.tflite.scope import Converter, Scope
from tensorkiln.compiler.ir.graph import Tensor, require
from tensorkiln.compiler.ir.relax_bridge import emit

_SET_ROW = "SET_ROW"


def with_row_updates(body: Subgraph) -> list[FileOperator]:
    makers = {tensor: op for op in body.operators for tensor in op.outputs}
    operators = list(body.operators)
    for index, op in enumerate(operators):
        # As a loop's output it keeps its shape, so the two slices leave out exactly the row.
        if op.kind == "CONCATENATION" and len(op.inputs) == 3 and op.result in body.outputs:
            before, after = makers.get(op.inputs[0]), makers.get(op.inputs[2])
            if before and after and _are_around_a_row(before, after):
                rows, _, sizes = before.inputs
                origin = replace(op.origin, operator=_SET_ROW)
                operators[index] = replace(op, origin=origin, operands=[rows, op.inputs[1], sizes])
    read = {tensor for op in operators for tensor in op.inputs} | set(body.outputs)
    return [op for op in operators if op.kind != "SLICE" or op.result in read]


def _are_around_a_row(before: FileOperator, after: FileOperator) -> bool:
    if not all(op.kind == "SLICE" and len(op.inputs) == 3 for op in (before, after)):
        return False
    (rows, start, sizes), (same_rows, _, rest) = before.inputs, after.inputs
    if rows is not same_rows or sizes.data is not None or start.data is None or rest.data is None:
        return False
    return not start.data.any() and bool((rest.data == -1).all())


def _set_row(scope: Scope, op: FileOperator) -> Tensor:
    rows, row, sizes = op.inputs
    options = op.options("ConcatenationOptions")
    require(not options or not options.Axis(), "a shape depends on the data")
    require(row.is_quantized_like(rows), "its inputs and output must be quantized alike")
    first_only = Tensor.constant((np.arange(len(rows.shape)) == 0).astype(sizes.dtype))
    starts = emit(scope.builder, relax.op.multiply, scope[sizes], first_only)
    return updated(scope, scope[rows], scope[row], starts)


CONVERTERS: dict[str, Converter] = {_SET_ROW: _set_row}
