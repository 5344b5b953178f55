"""The boxes that a suppression has kept so far."""

from collections.abc import Sequence

from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.program import Helper, operations

_OVERLAP = Helper(
    "overlap",
    """\
/* The intersection over the union of two boxes, each with its lower corner first. */
static float $self(const float *a, const float *b) {
    const float height = (a[2] < b[2] ? a[2] : b[2]) - (a[0] > b[0] ? a[0] : b[0]);
    if (!(height > 0)) return 0;
    const float width = (a[3] < b[3] ? a[3] : b[3]) - (a[1] > b[1] ? a[1] : b[1]);
    const float shared = height * width;
    if (!(shared > 0)) return 0;
    const float first = (a[2] - a[0]) * (a[3] - a[1]), second = (b[2] - b[0]) * (b[3] - b[1]);
    return shared / (first + second - shared);
}""",
    cost=operations(call=1, load=6, float=4, float_compare=4),
)


class KeptBoxes:
    """The candidate is stored after the last kept box, so keeping it only raises the count."""

    def __init__(self, k: KernelBuilder, limit: int) -> None:
        self._k, self._corners = k, Place(k.scratch("kept_boxes", "float32", 4 * limit))
        self._count = k.variable("kept", 0)

    @property
    def count(self) -> Expr:
        return self._count[0]

    @property
    def candidate(self) -> Place:
        return self._corners.plus(4 * self.count)

    def keep(self) -> None:
        self._k.store(self._count, 0, self.count + 1)

    def propose_corners(self, box: Place) -> None:
        """The box is given by any two opposite corners."""
        for axis in range(2):
            self._k.put(self.candidate + axis, tirx.Min(box[axis], box[axis + 2]))
            self._k.put(self.candidate + axis + 2, tirx.Max(box[axis], box[axis + 2]))

    def propose_centre(self, centre: Sequence[Expr], size: Sequence[Expr]) -> None:
        for axis in range(2):
            middle = self._k.let("centre", centre[axis])
            half = self._k.let("half", size[axis] * 0.5)
            self._k.put(self.candidate + axis, middle - half)
            self._k.put(self.candidate + axis + 2, middle + half)

    def overlap(self, kept: Expr) -> Expr:
        boxes = self.candidate, self._corners + 4 * kept
        return self._k.value_of(_OVERLAP, *(box.pointer() for box in boxes), dtype="float32")

    def can_keep_candidate(self, most_overlap: Expr) -> Expr:
        """Whether no kept box overlaps the candidate by more than `most_overlap`."""
        k, other = self._k, self._k.variable("other", 0)
        with k.as_long_as(
            tirx.all(other[0] < self.count, ~(self.overlap(other[0]) > most_overlap))
        ):
            k.store(other, 0, other[0] + 1)
        return other[0] == self.count


def declare_zeroed(k: KernelBuilder, name: str, dtype: str, count: int) -> Expr:
    """An output whose rows past the count must be zero."""
    buffer = k.tensor(name, dtype, count)
    k.clear(Place(buffer), count)
    return buffer
