"""Operators that move values about, whatever their type, where TVM's importer falls short."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from tvm import tirx

from tensorkiln.compiler.importers.tflite.reader import FileOperator, FileTensor
from tensorkiln.compiler.importers.tflite.scope import (
    Converter,
    Scope,
    known,
    known_number,
    required_options,
)
from tensorkiln.compiler.ir.graph import Tensor, axis_of, require
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit_te
from tensorkiln.tensors import round_half_away

# These only choose among codes, so TVM's conversion for plain integers is exact.
ON_RAW_CODES = frozenset(
    """ARG_MAX ARG_MIN BROADCAST_TO DEPTH_TO_SPACE GATHER GATHER_ND MAXIMUM MINIMUM PACK
    REDUCE_MAX REDUCE_MIN REVERSE_V2 SELECT SELECT_V2 SPACE_TO_DEPTH TILE TOPK_V2
    TRANSPOSE
    """.split()
)


def _reshape(scope: Scope, op: FileOperator) -> Tensor:
    require(op.result.dtype == op.inputs[0].dtype, "its input and output must have one type")
    return scope.builder.reshape(scope[op.inputs[0]], op.result.shape)


def _concatenation(scope: Scope, op: FileOperator) -> Tensor:
    options = required_options(op, "ConcatenationOptions")
    require(not options.FusedActivationFunction(), "its fused activation is not supported")
    is_alike = all(tensor.is_quantized_like(op.result) for tensor in op.inputs)
    require(is_alike, "its inputs and output must be quantized alike")
    return scope.builder.concatenate([scope[tensor] for tensor in op.inputs], options.Axis())


def _pieces(scope: Scope, op: FileOperator, source: FileTensor, axis: int) -> list[Tensor]:
    """The outputs' own shapes say how the input is cut."""
    pieces, start, axis = [], 0, axis_of(source.shape, axis)
    for result in op.outputs:
        size = result.shape[axis] if len(result.shape) == len(source.shape) else 1
        part, start = range(start, start + size), start + size
        require(start <= source.shape[axis], "the outputs are larger than the input")
        piece = scope.builder.along(scope[source], axis, part)
        pieces.append(scope.builder.reshape(piece, result.shape))
    return pieces


def _strided_slice(scope: Scope, op: FileOperator) -> Tensor:
    section = scope.builder.slice(scope[op.inputs[0]], slice_ranges(op))
    return scope.builder.reshape(section, op.result.shape)


def slice_ranges(op: FileOperator) -> list[range]:
    """What a STRIDED_SLICE takes of each axis of its input."""
    source, options = op.inputs[0], required_options(op, "StridedSliceOptions")
    begins, ends, strides = (known(tensor).tolist() for tensor in op.inputs[1:])
    require(len(begins) == len(ends) == len(strides), "its bounds and strides differ in length")
    ranges: list[range] = []
    for index, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        bit = 1 << index
        if options.EllipsisMask() & bit:
            later = len(begins) - index - 1 - (options.NewAxisMask() >> index + 1).bit_count()
            ranges += map(range, source.shape[len(ranges) : len(source.shape) - later])
        elif not options.NewAxisMask() & bit:
            start = None if options.BeginMask() & bit else begin
            stop = None if options.EndMask() & bit else end + begin * options.Offset()
            axis = range(source.shape[axis_of(source.shape, len(ranges))])
            shrinks = options.ShrinkAxisMask() & bit
            require(stride or shrinks, "a stride is 0")
            ranges.append(axis[start:][:1] if shrinks else axis[start:stop:stride])
    return [*ranges, *map(range, source.shape[len(ranges) :])]


def _pad(scope: Scope, op: FileOperator) -> Tensor:
    source, widths, *fill = op.inputs
    value = known_number(fill[0]) if fill else op.result.declared().zero_point
    return scope.builder.pad(scope[source], known(widths).tolist(), value)


def _resize_nearest(scope: Scope, op: FileOperator) -> Tensor:
    options, value = op.options("ResizeNearestNeighborOptions"), scope[op.inputs[0]]
    corners, centres = (options.AlignCorners(), options.HalfPixelCenters()) if options else (0, 0)
    for axis in (1, 2):
        old, new = op.inputs[0].shape[axis], op.result.shape[axis]
        less = corners and new > 1
        ratio = np.float32(old - less) / np.float32(new - less)
        places = (np.arange(new, dtype=np.float32) + np.float32(centres / 2)) * ratio
        nearest = (round_half_away(places) if corners else np.floor(places)).clip(0, old - 1)
        value = scope.builder.take(value, nearest, axis)
    return value


def _mirror_pad(scope: Scope, op: FileOperator) -> Tensor:
    (source, widths), options = op.inputs, op.options("MirrorPadOptions")
    repeats_edge = options and options.Mode() == tflite.MirrorPadMode.SYMMETRIC
    require(widths.shape == (len(source.shape), 2), "it needs two widths for each axis")
    for size, width in zip(source.shape, known(widths), strict=True):
        require(0 <= width.min() <= width.max() <= size, "the padding is out of range")
    mode = "symmetric" if repeats_edge else "reflect"
    return scope.builder.pad_with_itself(scope[source], known(widths), mode)


def block_sizes(op: FileOperator) -> list[int]:
    """Of a SPACE_TO_BATCH_ND or a BATCH_TO_SPACE_ND."""
    source, blocks, margins = op.inputs
    sizes: list[int] = known(blocks).tolist()
    fits = 0 < len(sizes) < len(source.shape) and margins.shape == (len(sizes), 2)
    require(fits and min(sizes) > 0, "its blocks do not match its input")
    return sizes


def _space_to_batch(scope: Scope, op: FileOperator) -> Tensor:
    """Pads with a real zero, as LiteRT does. TensorFlow Lite Micro leaves that value unset."""
    (source, _, widths), builder = op.inputs, scope.builder
    block = block_sizes(op)
    everywhere = np.pad(known(widths), [(1, len(source.shape) - len(block) - 1), (0, 0)])
    padded = builder.pad(scope[source], everywhere.tolist(), op.result.declared().zero_point)
    batch, *sizes = padded.shape
    split = [part for size, b in zip(sizes, block, strict=False) for part in (size // b, b)]
    grid = builder.reshape(padded, [batch, *split, int(np.prod(sizes[len(block) :]))])
    order = [*range(2, len(split) + 1, 2), 0, *range(1, len(split) + 2, 2)]
    return builder.reshape(builder.transpose(grid, order), op.result.shape)


def _batch_to_space(scope: Scope, op: FileOperator) -> Tensor:
    (source, _, crops), builder = op.inputs, scope.builder
    block, (batch, *sizes) = block_sizes(op), source.shape
    count, batch = len(block), batch // int(np.prod(block))
    grid = builder.reshape(scope[source], [*block, batch, *sizes])
    woven = [axis for i in range(count) for axis in (count + 1 + i, i)]
    order = [count, *woven, *range(2 * count + 1, count + 1 + len(sizes))]
    whole = [batch, *(size * b for size, b in zip(sizes, block, strict=False)), *sizes[count:]]
    cuts = np.pad(known(crops), [(1, len(sizes) - count), (0, 0)]).tolist()
    require(np.min(cuts) >= 0, "negative cropping is not supported")
    ranges = [range(a, size - b) for size, (a, b) in zip(whole, cuts, strict=True)]
    return builder.slice(builder.reshape(builder.transpose(grid, order), whole), ranges)


def updated(scope: Scope, whole: Tensor, piece: Tensor, corner: Tensor) -> Tensor:
    require(len(whole.shape) == len(piece.shape) == corner.count, "its inputs differ in rank")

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

        return ops.compute(x.shape, element, "updated")

    result: Tensor = emit_te(scope.builder, compute, whole, piece, corner)
    return result


def _slice(scope: Scope, op: FileOperator) -> Tensor:
    source, corner, sizes = (scope[tensor] for tensor in op.inputs)
    require(len(source.shape) == corner.count == sizes.count, "its inputs differ in rank")
    is_sized = sizes.data is not None and (corner.data is not None or sizes.data.min() >= 0)
    require(is_sized, "the shape of its result depends on the data")
    if corner.data is not None:
        parts = zip(corner.data.tolist(), sizes.known.tolist(), source.shape, strict=True)
        ranges = [range(at, whole if size < 0 else at + size) for at, size, whole in parts]
        is_inside = all(
            0 <= r.start <= r.stop <= n for r, n in zip(ranges, source.shape, strict=True)
        )
        require(is_inside, "it reaches outside its input")
        return scope.builder.slice(source, ranges)

    def compute(x: Any, starts: Any) -> Any:
        def element(*at: Any) -> Any:
            return x[tuple(starts[axis] + i for axis, i in enumerate(at))]

        return ops.compute(sizes.known.tolist(), element, "section")

    section: Tensor = emit_te(scope.builder, compute, source, corner)
    return section


CONVERTERS: dict[str, Converter] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "CONCATENATION": _concatenation,
    "DENSIFY": lambda scope, op: scope[op.inputs[0]],
    "DYNAMIC_UPDATE_SLICE": lambda scope, op: updated(scope, *(scope[t] for t in op.inputs)),
    "EXPAND_DIMS": _reshape,
    "MIRROR_PAD": _mirror_pad,
    "PAD": _pad,
    "PADV2": _pad,
    "RESHAPE": _reshape,
    "RESIZE_NEAREST_NEIGHBOR": _resize_nearest,
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPLIT": lambda scope, op: _pieces(scope, op, op.inputs[1], known_number(op.inputs[0])),
    "SPLIT_V": lambda scope, op: _pieces(scope, op, op.inputs[0], known_number(op.inputs[2])),
    "SQUEEZE": _reshape,
    "STRIDED_SLICE": _strided_slice,
    "UNPACK": lambda scope, op: _pieces(
        scope, op, op.inputs[0], required_options(op, "UnpackOptions").Axis()
    ),
}
