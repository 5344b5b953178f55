"""The operators of tf.signal. The reader gives a complex tensor a last axis of two floats."""

from dataclasses import replace
from functools import partial

from tensorkiln.compiler.importers import spectra
from tensorkiln.compiler.importers.tflite import open_shapes
from tensorkiln.compiler.importers.tflite.movement import slice_ranges
from tensorkiln.compiler.importers.tflite.reader import FileOperator, FileTensor
from tensorkiln.compiler.importers.tflite.scope import Converter, Scope, known
from tensorkiln.compiler.ir.graph import Expr, Tensor, require
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit_one
from tensorkiln.tensors import Shape


def _rfft2d(scope: Scope, op: FileOperator) -> Tensor:
    (source, lengths), builder = op.inputs, scope.builder
    is_sound = source.dtype == "float32" and len(source.shape) > 1 and lengths.shape == (2,)
    require(is_sound and not source.is_complex, "it takes a float32 matrix and two lengths")
    height, width = known(lengths).tolist()
    rows = spectra.real_transform(builder, scope[source], width)
    if height == 1:
        return builder.along(rows, -3, range(1))
    *batch, row, column, pair = range(len(rows.shape))
    order = [*batch, column, row, pair]
    columns = spectra.complex_transform(builder, builder.transpose(rows, order), height, False)
    return builder.transpose(columns, order)


def _magnitude(scope: Scope, op: FileOperator) -> Tensor:
    def compute(pairs: Expr) -> Expr:
        return ops.sqrt(ops.sum(ops.square(pairs), -1))

    return emit_one(scope.builder, compute, scope[op.inputs[0]])


def _part(index: int, scope: Scope, op: FileOperator) -> Tensor:
    return spectra.part(scope.builder, scope[op.inputs[0]], index)


def _cast(scope: Scope, op: FileOperator) -> Tensor:
    source = op.inputs[0]
    if source.is_complex:
        return scope[source] if op.result.is_complex else _part(0, scope, op)
    reals = emit_one(scope.builder, ops.astype, scope[source], "float32")
    return spectra.as_complex(scope.builder, reals)


def _multiply(scope: Scope, op: FileOperator) -> Tensor:
    def compute(x: Expr, y: Expr) -> Expr:
        left, right = (ops.bound(ops.split(each, 2, -1)) for each in (x, y))
        a, b, c, d = (ops.bound(pair[index]) for pair in (left, right) for index in (0, 1))
        return ops.concat([a * c - b * d, a * d + b * c], -1)

    return emit_one(scope.builder, compute, *scope.operands(op))


def _as_in_file(op: FileOperator) -> FileOperator:
    """With the shapes that its settings speak of."""

    def unpaired(tensor: FileTensor) -> FileTensor:
        return replace(tensor, shape=tensor.shape[:-1], open_axes=tensor.open_axes[:-1])

    operands = [unpaired(op.inputs[0]), *op.operands[1:]]
    return replace(op, operands=operands, outputs=[unpaired(op.result)])


def _result_shape(op: FileOperator) -> Shape:
    open_shapes.settle_results(plain := _as_in_file(op))
    return (*plain.result.shape, 2)


def _reshape(scope: Scope, op: FileOperator) -> Tensor:
    return scope.builder.reshape(scope[op.inputs[0]], _result_shape(op))


def _strided_slice(scope: Scope, op: FileOperator) -> Tensor:
    section = scope.builder.slice(scope[op.inputs[0]], [*slice_ranges(_as_in_file(op)), range(2)])
    return scope.builder.reshape(section, _result_shape(op))


def _transpose(scope: Scope, op: FileOperator) -> Tensor:
    order, axes = known(op.inputs[1]), list(range(len(op.inputs[0].shape) - 1))
    require(sorted(order % max(len(axes), 1)) == axes, "its perm is no order of the input's axes")
    return scope.builder.transpose(
        scope[op.inputs[0]], [*(order % len(order)).tolist(), len(order)]
    )


_CONVERTERS: dict[str, Converter] = {
    "CAST": _cast,
    "COMPLEX_ABS": _magnitude,
    "EXPAND_DIMS": _reshape,
    "IMAG": partial(_part, 1),
    "MUL": _multiply,
    "REAL": partial(_part, 0),
    "RESHAPE": _reshape,
    "RFFT2D": _rfft2d,
    "SQUEEZE": _reshape,
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": _transpose,
}


def convert(scope: Scope, op: FileOperator) -> Tensor:
    require(op.kind in _CONVERTERS, "it is not supported on complex numbers")
    result: Tensor = _CONVERTERS[op.kind](scope, op)
    return result
