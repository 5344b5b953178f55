"""The end of an SSD. Scores are compared as they are stored, and a box is decoded only when its
turn comes, so neither tensor is ever held as floats."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.detection import Detections
from tensorkiln.compiler.ir.graph import Expr, Tensor
from tensorkiln.compiler.ir.trained import trained_if
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.portable.boxes import KeptBoxes, declare_zeroed
from tensorkiln.compiler.kernels.portable.heap import Heap, descending
from tensorkiln.compiler.kernels.program import Kernel


def detections(layer: Detections) -> Kernel:
    writer = _Writer(layer)
    if layer.class_limit is None:
        writer.all_classes_at_once()
    else:
        writer.class_by_class(min(layer.class_limit, layer.limit))
    return writer.k.finish("detections", "decodes and suppresses, from a heap")


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


class _Writer:
    def __init__(self, layer: Detections) -> None:
        self.k = k = KernelBuilder()
        self._layer, (_, self._length, self._columns) = layer, layer.inputs[1].shape
        self._encodings, self._scores, self._anchors = (
            k.tensor(name, each.dtype, each.count)
            for name, each in zip(("encodings", "scores", "anchors"), layer.inputs, strict=True)
        )
        names = "boxes", "classes", "best_scores", "count"
        self._boxes, self._classes, self._best, self._count = (
            declare_zeroed(k, name, "float32", each.count)
            for name, each in zip(names, layer.outputs, strict=True)
        )

    def all_classes_at_once(self) -> None:
        k, layer = self.k, self._layer
        best = k.scratch("best", layer.inputs[1].dtype, self._length)
        with k.loop("box", self._length) as box:
            k.store(best, box, self._score(box, self._best_class(box)))

        def report(kept: KeptBoxes, box: Expr) -> None:
            first = kept.count * layer.classes_per_box
            count = min(layer.classes_per_box, layer.classes)
            if count == 1:
                self._write(first, kept, box, self._best_class(box))
                return
            # LiteRT leaves ties between classes to its heap.
            kinds = Heap(
                k, count, layer.classes, lambda a, b: self._score(box, a) > self._score(box, b)
            )
            kinds.keep_last(count, layer.classes)
            with k.as_long_as(kinds.size > 0):
                kind = kinds.pop("kind")
                self._write(first + kinds.size, kept, box, kind)

        k.store(self._count, 0, self._suppress(lambda box: best[box], layer.limit, report))

    def class_by_class(self, limit: int) -> None:
        k, most = self.k, self._layer.limit
        total = k.variable("total", 0)
        with k.loop("kind", self._layer.classes) as kind:

            def insert(kept: KeptBoxes, box: Expr) -> None:
                """It goes after all rows that score at least as well. The last row may drop out."""
                score = k.let("score", self._real(self._score(box, kind), self._layer.inputs[1]))
                row = k.variable("row", total[0])
                with k.as_long_as(tirx.all(row[0] > 0, self._best[row[0] - 1] < score)):
                    with k.when(row[0] < most):
                        self._move_down(row[0] - 1)
                    k.store(row, 0, row[0] - 1)
                with k.when(row[0] < most):
                    self._write(row[0], kept, box, kind)
                k.store(total, 0, tirx.min(total[0] + 1, most))

            self._suppress(lambda box: self._score(box, kind), limit, insert)
        k.store(self._count, 0, total[0])

    def _suppress(
        self, score: Callable[[Expr], Expr], limit: int, report: Callable[[KeptBoxes, Expr], None]
    ) -> Expr:
        """Returns how many boxes it kept."""
        k = self.k
        heap, kept = Heap(k, self._length, self._length, descending(score)), KeptBoxes(k, limit)
        with k.loop("box", self._length) as box, k.when(self._is_enough(score(box))):
            heap.push(box)
        with k.as_long_as(tirx.all(heap.size > 0, kept.count < limit)):
            box = heap.pop("box")
            self._decode(kept, box)
            with k.when(kept.can_keep_candidate(_number(self._layer.most_overlap))):
                report(kept, box)
                kept.keep()
        return kept.count

    def _is_enough(self, score: Expr) -> Expr:
        scores, least = self._layer.inputs[1], self._layer.least_score
        if scores.is_float:
            return score >= _number(least)
        codes = np.arange(np.iinfo(scores.dtype).min, np.iinfo(scores.dtype).max + 1)
        real = (codes - scores.zero_point).astype(np.float32) * np.float32(scores.scale)
        first = int(codes[0] + np.count_nonzero(real < np.float32(least)))
        return self.k.let("code", wide(score)) >= first

    def _real(self, value: Expr, tensor: Tensor) -> Expr:
        if tensor.is_float:
            return value
        zero = trained_if(self._layer.is_updatable, tensor.zero_point)
        return (wide(value) - zero).astype("float32") * _number(tensor.scale)

    def _score(self, box: Expr, kind: Expr) -> Expr:
        return self._scores[box * self._columns + (kind + (self._columns - self._layer.classes))]

    def _best_class(self, box: Expr) -> Expr:
        k, found = self.k, self.k.variable("found", 0)
        if self._layer.classes > 1:
            with (
                k.loop("kind", self._layer.classes, 1) as kind,
                k.when(self._score(box, kind) > self._score(box, found[0])),
            ):
                k.store(found, 0, kind)
        return found[0]

    def _decode(self, kept: KeptBoxes, box: Expr) -> None:
        encodings, _, anchors = self._layer.inputs
        given = Place(self._encodings, box * encodings.shape[2])
        shift = [
            self._real(given[i], encodings) / _number(divisor)
            for i, divisor in enumerate(self._layer.divisors)
        ]
        anchor = [self._real(self._anchors[box * 4 + i], anchors) for i in range(4)]
        kept.propose_centre(
            [shift[axis] * anchor[axis + 2] + anchor[axis] for axis in range(2)],
            [tirx.exp(shift[axis]) * anchor[axis] for axis in (2, 3)],
        )

    def _write(self, row: Expr, kept: KeptBoxes, box: Expr, kind: Expr) -> None:
        for i in range(4):
            self.k.store(self._boxes, row * 4 + i, kept.candidate[i])
        self.k.store(self._classes, row, kind)
        self.k.store(self._best, row, self._real(self._score(box, kind), self._layer.inputs[1]))

    def _move_down(self, row: Expr) -> None:
        for buffer, width in ((self._boxes, 4), (self._classes, 1), (self._best, 1)):
            for i in range(width):
                self.k.store(buffer, (row + 1) * width + i, buffer[row * width + i])
