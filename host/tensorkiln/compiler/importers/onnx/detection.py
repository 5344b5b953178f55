"""NonMaxSuppression, whose number of rows depends on the data, and the nodes that follow it.

Its result gets as many rows as there can be, and a count. A node that treats each row by itself
passes the count on. Any other would take the unfilled rows for real ones, and is refused.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from tensorkiln.compiler.importers.onnx.converters import Call
from tensorkiln.compiler.importers.onnx.expansions import attributes_of
from tensorkiln.compiler.importers.onnx.folding import folded
from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.detection import ClassSuppression
from tensorkiln.compiler.ir.graph import Expr, Tensor, require
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit_one
from tensorkiln.errors import UnsupportedError
from tensorkiln.tensors import Array, Counted, Shape, TensorSpec

_ON_ELEMENTS = frozenset(
    """Abs Add And Cast CastLike Ceil Clip DequantizeLinear Div Equal Exp Expand Floor Greater
    GreaterOrEqual Identity Less LessOrEqual Log Max Min Mod Mul Neg Not Or Pow QuantizeLinear Relu
    Round Sigmoid Sqrt Sub Sum Where""".split()
)
_MIXES_ROWS = (
    "it depends on how many boxes NonMaxSuppression keeps, which only the data decides; "
    "end the model before it"
)


@dataclass(frozen=True)
class _Rows:
    axis: int
    count: Tensor
    is_padded: bool = False  # with zeros, already


class CountedRows:
    """Knows, by their names, the values of which only some rows are filled."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._rows: dict[str, _Rows] = {}
        # Constants that come from the shape of such a value, as they would be with one more row.
        self._sizes: dict[str, Array] = {}

    def suppress(self, call: Call, name: str) -> Tensor:
        boxes, scores, limit = *call.inputs[:2], call.given(2)
        require(
            limit and limit.data is not None, "its max_output_boxes_per_class must be a constant"
        )
        assert limit
        fits = len(scores.shape) == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
        require(fits, "its boxes do not match its scores")
        (images, classes, length), most = scores.shape, int(limit.known.item())
        require(most > 0 and scores.count, "it can keep no box")
        overlap = call.given(3) or Tensor.constant(np.float32(0))
        inputs = (boxes, scores, overlap, *filter(None, [call.given(4)]))
        require(all(each.dtype == "float32" for each in inputs), "it needs float32 values")
        require(
            all(each.count == 1 for each in inputs[2:]), "its thresholds must be single numbers"
        )
        most, has_centres = min(most, length), bool(call.attributes.get("center_point_box"))
        results = Tensor("int64", (images * classes * most, 3)), Tensor("int32", ())
        self._rows[name] = _Rows(0, results[1], is_padded=True)
        return self._builder.add(
            ClassSuppression(inputs, results, most, has_centres), inputs, *results
        )

    def follow(self, node: onnx.NodeProto, values: Mapping[str, Any], opset: int) -> None:
        """After the node was converted."""
        counted = {i: self._rows[name] for i, name in enumerate(node.input) if name in self._rows}
        sized = [i for i, name in enumerate(node.input) if name in self._sizes]
        if not (counted or sized):
            return
        inputs, results = (
            [values.get(name) for name in names] for names in (node.input, node.output)
        )
        if node.op_type == "Shape" or not counted:
            require(all(each and each.data is not None for each in results), _MIXES_ROWS)
            longer = folded(node, list(map(self._with_another_row, node.input, inputs)), opset)
            if longer is None:
                raise UnsupportedError(_MIXES_ROWS)
            self._sizes |= zip(node.output, longer, strict=False)
            return
        require(not sized or (sized == [1] and node.op_type in ("Expand", "Reshape")), _MIXES_ROWS)
        found = {self._passed_on(node, inputs, results[0], *each) for each in counted.items()}
        require(len(found) == 1, _MIXES_ROWS)
        self._rows |= dict.fromkeys(node.output, found.pop())

    def rename(self, old: Sequence[str], new: Sequence[str]) -> None:
        for before, after in zip(old, new, strict=False):
            self._rows |= {after: self._rows[before]} if before in self._rows else {}
            self._sizes |= {after: self._sizes[before]} if before in self._sizes else {}

    def _with_another_row(self, name: str, value: Tensor | None) -> Tensor | None:
        if value and name in self._rows:
            return Tensor(value.dtype, _lengthened(value.shape, self._rows[name].axis))
        return Tensor.constant(self._sizes[name]) if name in self._sizes else value

    def _passed_on(
        self, node: onnx.NodeProto, inputs: list[Any], result: Any, place: int, rows: _Rows
    ) -> _Rows:
        size = inputs[place].shape[rows.axis]
        if node.op_type == "Reshape" and not place:
            target = self._sizes.get(node.input[1], inputs[1].known).tolist()
            axis = _axis_after_reshape(inputs[0].shape, rows.axis, target, result.shape)
        else:
            axis = _axis_after(node, inputs, result.shape, place, rows.axis)
        if axis is None:
            raise UnsupportedError(_MIXES_ROWS)
        if node.op_type == "Slice" and result.shape[axis] < size:
            most = Tensor.constant(np.int32(result.shape[axis]))
            return _Rows(axis, emit_one(self._builder, ops.minimum, rows.count, most))
        require(result.shape[axis] == size, _MIXES_ROWS)
        return _Rows(axis, rows.count)

    def finish(
        self, specs: Sequence[TensorSpec], results: Sequence[Tensor]
    ) -> tuple[list[TensorSpec], list[Tensor]]:
        """The model's outputs with zeros in their unfilled rows, and then their counts."""
        specs, results, places = list(specs), list(results), dict[Tensor, int]()
        for index, spec in enumerate(specs[:]):
            require(spec.name not in self._sizes, f"output {spec.name!r}: {_MIXES_ROWS}")
            if rows := self._rows.get(spec.name):
                if rows.count not in places:
                    places[rows.count] = len(specs)
                    specs.append(TensorSpec(f"{spec.name}_count", "int32", ()))
                    results.append(rows.count)
                specs[index] = replace(spec, counted=Counted(places[rows.count], rows.axis))
                results[index] = (
                    results[index] if rows.is_padded else self._padded(results[index], rows)
                )
        return specs, results

    def _padded(self, value: Tensor, rows: _Rows) -> Tensor:
        later = [1] * (len(value.shape) - 1 - rows.axis)
        numbers = np.arange(value.shape[rows.axis], dtype=np.int32).reshape(-1, *later)

        def compute(x: Expr, row: Expr, count: Expr) -> Expr:
            return ops.where(row < count, x, ops.const(0, value.dtype))

        return emit_one(self._builder, compute, value, Tensor.constant(numbers), rows.count)


def _axis_after(
    node: onnx.NodeProto, inputs: list[Any], result: Shape, place: int, axis: int
) -> int | None:
    """Where the rows of the input at `place` are in the result, if they stay apart."""
    kind, attributes, shape = node.op_type, attributes_of(node), inputs[place].shape
    rank, grown = len(shape), len(result) - len(shape)
    settings = [
        None if each is None or each.data is None else each.data.ravel().tolist()
        for each in inputs[1:]
    ]
    if kind in _ON_ELEMENTS:
        return axis + grown
    if kind == "Gather":
        along = attributes.get("axis", 0) % len(inputs[0].shape)
        return along + axis if place else None if along == axis else axis + grown * (along < axis)
    if kind == "GatherND":
        return axis if place and axis < rank - 1 else None
    if place and kind != "Concat":
        return None
    if kind == "Transpose":
        return list(attributes.get("perm", range(rank)[::-1])).index(axis)
    if kind == "Slice":
        starts, ends, axes, steps = [*settings, None, None][:4]
        cuts = zip(axes or range(rank), starts or [], ends or [], steps or [1] * rank, strict=False)
        own = [cut for along, *cut in cuts if along % rank == axis]
        return axis if all(start == 0 <= end and step == 1 for start, end, step in own) else None
    if kind in ("Concat", "Split"):
        return None if attributes.get("axis", 0) % rank == axis else axis
    if kind == "Unsqueeze":
        added = {each % len(result) for each in settings[0] or []}
        return [each for each in range(len(result)) if each not in added][axis]
    if kind == "Flatten":
        after = int(axis >= len(shape[: attributes.get("axis", 1)]))
        return after if after in _axes_with_rows(shape, axis, result) else None
    if kind == "Squeeze":
        ones = [each for each in range(rank) if shape[each] == 1]
        gone = {each % rank for each in (settings and settings[0]) or ones}
        return None if axis in gone else axis - sum(each < axis for each in gone)
    if kind.startswith(("Reduce", "Arg")):
        given = [attributes.get("axis", 0)] if kind.startswith("Arg") else attributes.get("axes")
        gone = {each % rank for each in given or (settings and settings[0]) or range(rank)}
        return None if axis in gone else axis - sum(each < axis for each in gone) * bool(grown)
    return None


def _axis_after_reshape(shape: Shape, axis: int, target: list[int], result: Shape) -> int | None:
    """Sizes alone leave a choice, as when there is one row. So it is the axis that would grow with
    another row, for which `target` is the shape that the node asks for."""
    longer = _lengthened(shape, axis)
    sizes = [size or longer[index] for index, size in enumerate(target)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = math.prod(longer) // -math.prod(sizes)
    choices = _axes_with_rows(shape, axis, result)
    if tuple(sizes) == tuple(result) and -1 not in target:  # it runs only with all rows filled
        return next(iter(choices), None)
    return next((each for each in choices if tuple(sizes) == _lengthened(result, each)), None)


def _axes_with_rows(shape: Shape, axis: int, result: Shape) -> list[int]:
    """Those of a reshaped value that could hold the rows."""
    before = math.prod(shape[:axis]), shape[axis]
    return [i for i, size in enumerate(result) if (math.prod(result[:i]), size) == before]


def _lengthened(shape: Shape, axis: int) -> Shape:
    return tuple(size + (index == axis) for index, size in enumerate(shape))
