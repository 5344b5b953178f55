"""Operators that move values about, whatever their type, where TVM's importer falls short."""

from typing import Any

import numpy as np
import tflite
from tvm import relax, te, tirx, topi

from tensorkiln.compiler.importers.emitter import require, shape_of
from tensorkiln.compiler.importers.graph import Expr, constant, static_type, value_of
from tensorkiln.compiler.importers.layers import Pad
from tensorkiln.compiler.importers.tflite.reader import Operator, Tensor
from tensorkiln.compiler.importers.tflite.scope import (
    Converter,
    Scope,
    known,
    require_types,
    required_options,
)
from tensorkiln.tensors import Array

# These only choose among codes, so TVM's conversion for plain integers is exact.
ON_RAW_CODES = frozenset(
    """ARG_MAX ARG_MIN BROADCAST_TO DEPTH_TO_SPACE GATHER GATHER_ND MAXIMUM MINIMUM PACK
    REDUCE_MAX REDUCE_MIN REVERSE_V2 SELECT SELECT_V2 SLICE SPACE_TO_DEPTH TILE TOPK_V2
    TRANSPOSE
    """.split()
)


def _reshape(scope: Scope, op: Operator) -> Expr:
    require_types(op.result.dtype, op.inputs[0])
    return scope.emit.reshape(scope[op.inputs[0]], op.result.shape)


def _concatenation(scope: Scope, op: Operator) -> Expr:
    options = required_options(op, "ConcatenationOptions")
    require(not options.FusedActivationFunction(), "its fused activation is not supported")
    is_alike = all(tensor.is_quantized_like(op.result) for tensor in op.inputs)
    require(is_alike, "its inputs and output must be quantized alike")
    return scope.emit(relax.op.concat([scope[tensor] for tensor in op.inputs], options.Axis()))


def _section(scope: Scope, value: Expr, ranges: list[range]) -> Expr:
    def compute(x: Any) -> Any:
        def element(*at: Any) -> Any:
            return x[tuple(r.start + i * r.step for r, i in zip(ranges, at, strict=True))]

        return te.compute([len(r) for r in ranges], element, "section")

    is_whole = ranges == [range(size) for size in shape_of(value)]
    return value if is_whole else scope.emit.te(compute, value)


def _pieces(scope: Scope, op: Operator, source: Tensor, axis: int) -> list[Expr]:
    """The outputs' own shapes say how the input is cut."""
    pieces, start = [], 0
    for result in op.outputs:
        ranges = [range(size) for size in source.shape]
        size = result.shape[axis] if len(result.shape) == len(source.shape) else 1
        ranges[axis], start = range(start, start + size), start + size
        require(start <= source.shape[axis], "the outputs are larger than the input")
        pieces.append(scope.emit.reshape(_section(scope, scope[source], ranges), result.shape))
    return pieces


def _strided_slice(scope: Scope, op: Operator) -> Expr:
    section = _section(scope, scope[op.inputs[0]], slice_ranges(op))
    return scope.emit.reshape(section, op.result.shape)


def slice_ranges(op: Operator) -> list[range]:
    """What a STRIDED_SLICE takes of each axis of its input."""
    source, options = op.inputs[0], required_options(op, "StridedSliceOptions")
    begins, ends, strides = (known(tensor).tolist() for tensor in op.inputs[1:])
    ranges: list[range] = []
    for index, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        bit = 1 << index
        if options.EllipsisMask() & bit:
            later = len(begins) - index - 1 - (options.NewAxisMask() >> index + 1).bit_count()
            ranges += map(range, source.shape[len(ranges) : len(source.shape) - later])
        elif not options.NewAxisMask() & bit:
            start = None if options.BeginMask() & bit else begin
            stop = None if options.EndMask() & bit else end + begin * options.Offset()
            axis = range(source.shape[len(ranges)])
            shrinks = options.ShrinkAxisMask() & bit
            ranges.append(axis[start:][:1] if shrinks else axis[start:stop:stride])
    return [*ranges, *map(range, source.shape[len(ranges) :])]


def _padded(scope: Scope, value: Expr, widths: Array, fill: float) -> Expr:
    require(widths.min() >= 0, "negative padding is not supported")
    before, after = widths.T.tolist()
    dtype, shape = static_type(value.ty)
    is_plain = "int" in dtype or (fill == 0 and not np.signbit(fill))
    if is_plain and widths.any() and all(shape) and value_of(value) is None:
        layer = Pad(dtype, shape, tuple(zip(before, after, strict=True)), int(fill))
        return scope.emit.layer(layer, [value], dtype, tuple((shape + widths.sum(axis=1)).tolist()))
    return scope.emit.te(
        lambda x: topi.nn.pad(x, before, after, tirx.const(fill, str(x.dtype))), value
    )


def _zero(tensor: Tensor) -> int:
    return tensor.zero_point if tensor.is_quantized else 0


def _pad(scope: Scope, op: Operator) -> Expr:
    source, widths, *fill = op.inputs
    value = known(fill[0]).item() if fill else _zero(op.result)
    return _padded(scope, scope[source], known(widths), value)


def _mirror_pad(scope: Scope, op: Operator) -> Expr:
    (source, widths), options = op.inputs, op.options("MirrorPadOptions")
    repeats_edge = options and options.Mode() == tflite.MirrorPadMode.SYMMETRIC
    value = scope[source]
    for axis, (size, width) in enumerate(zip(source.shape, known(widths), strict=True)):
        require(0 <= width.min() <= width.max() <= size, "the padding is out of range")
        if width.any():
            places = np.pad(range(size), width, "symmetric" if repeats_edge else "reflect")
            value = scope.emit(relax.op.take(value, constant(places.astype(np.int32)), axis))
    return value


def _space_to_batch(scope: Scope, op: Operator) -> Expr:
    """Pads with a real zero, as LiteRT does. TensorFlow Lite Micro leaves that value unset."""
    (source, blocks, widths), emit = op.inputs, scope.emit
    block = known(blocks).tolist()
    everywhere = np.pad(known(widths), [(1, len(source.shape) - len(block) - 1), (0, 0)])
    padded = _padded(scope, scope[source], everywhere, _zero(op.result))
    batch, *sizes = shape_of(padded)
    split = [part for size, b in zip(sizes, block, strict=False) for part in (size // b, b)]
    grid = emit.reshape(padded, [batch, *split, int(np.prod(sizes[len(block) :]))])
    order = [*range(2, len(split) + 1, 2), 0, *range(1, len(split) + 2, 2)]
    return emit.reshape(emit(relax.op.permute_dims(grid, order)), op.result.shape)


def _batch_to_space(scope: Scope, op: Operator) -> Expr:
    (source, blocks, crops), emit = op.inputs, scope.emit
    block, (batch, *sizes) = known(blocks).tolist(), source.shape
    count, batch = len(block), batch // int(np.prod(block))
    grid = emit.reshape(scope[source], [*block, batch, *sizes])
    woven = [axis for i in range(count) for axis in (count + 1 + i, i)]
    order = [count, *woven, *range(2 * count + 1, count + 1 + len(sizes))]
    whole = [batch, *(size * b for size, b in zip(sizes, block, strict=False)), *sizes[count:]]
    cuts = np.pad(known(crops), [(1, len(sizes) - count), (0, 0)]).tolist()
    require(np.min(cuts) >= 0, "negative cropping is not supported")
    ranges = [range(a, size - b) for size, (a, b) in zip(whole, cuts, strict=True)]
    return _section(scope, emit.reshape(emit(relax.op.permute_dims(grid, order)), whole), ranges)


def updated(scope: Scope, whole: Expr, piece: Expr, corner: Expr) -> Expr:
    def compute(x: Any, update: Any, starts: Any) -> Any:
        def element(*at: Any) -> Any:
            inner = [
                i - tirx.max(tirx.min(starts[axis].astype("int64"), size - part), 0)
                for axis, (i, size, part) in enumerate(zip(at, x.shape, update.shape, strict=True))
            ]
            inside = [
                tirx.all(i >= 0, i < part) for i, part in zip(inner, update.shape, strict=True)
            ]
            return tirx.if_then_else(tirx.all(*inside), update[tuple(inner)], x[at])

        return te.compute(x.shape, element, "updated")

    return scope.emit.te(compute, whole, piece, corner)


CONVERTERS: dict[str, Converter] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "CONCATENATION": _concatenation,
    "DYNAMIC_UPDATE_SLICE": lambda scope, op: updated(scope, *(scope[t] for t in op.inputs)),
    "EXPAND_DIMS": _reshape,
    "MIRROR_PAD": _mirror_pad,
    "PAD": _pad,
    "PADV2": _pad,
    "RESHAPE": _reshape,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPLIT": lambda scope, op: _pieces(scope, op, op.inputs[1], known(op.inputs[0]).item()),
    "SPLIT_V": lambda scope, op: _pieces(scope, op, op.inputs[0], known(op.inputs[2]).item()),
    "SQUEEZE": _reshape,
    "STRIDED_SLICE": _strided_slice,
    "UNPACK": lambda scope, op: _pieces(
        scope, op, op.inputs[0], required_options(op, "UnpackOptions").Axis()
    ),
}
