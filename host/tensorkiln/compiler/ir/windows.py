"""The geometry of convolutions and pools."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis of an image."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first element; what follows the last is implied

    @classmethod
    def fitting(cls, size: int, taps: int, stride: int, dilation: int, same: bool) -> "Axis":
        """With no padding, or with as much as keeps the size: TensorFlow's VALID and SAME."""
        span = (taps - 1) * dilation + 1
        outputs = -(-(size if same else size - span + 1) // stride)
        padding = max((outputs - 1) * stride + span - size, 0) // 2
        return cls(size, outputs, taps, stride, dilation, padding)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def extent(self) -> int:
        """From the first tap of the first window to the last of the last."""
        return (self.outputs - 1) * self.stride + self.span

    @property
    def padding_after(self) -> int:
        return max(self.extent - self.padding - self.size, 0)

    @property
    def interior(self) -> range:
        """The outputs whose window touches no padding."""
        first = -(-self.padding // self.stride)
        last = (self.size + self.padding - self.span) // self.stride
        return range(first, min(last + 1, self.outputs))

    @property
    def is_padded(self) -> bool:
        return len(self.interior) < self.outputs


@dataclass(frozen=True)
class Window:
    """A window sliding over a batch of images, with channels innermost."""

    batch: int
    rows: Axis
    columns: Axis
    channels: int

    @classmethod
    def dense(cls, rows: int, depth: int) -> "Window":
        return cls(rows, Axis(1, 1), Axis(1, 1), depth)

    def upright(self) -> "Window":
        """An image of one row is the same bytes as one of one column, whose rows are short."""
        rows = self.rows
        is_flat = rows.size == rows.outputs == rows.taps == 1 and not rows.padding
        return Window(self.batch, self.columns, Axis(1, 1), self.channels) if is_flat else self

    def with_padding_inside(self) -> "Window":
        """Over an image that has been padded."""
        rows, columns = (
            replace(axis, size=axis.padding + axis.size + axis.padding_after, padding=0)
            for axis in (self.rows, self.columns)
        )
        return replace(self, rows=rows, columns=columns)

    def result_shape(self, filters: int) -> tuple[int, int, int, int]:
        return self.batch, self.rows.outputs, self.columns.outputs, filters

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def pixels(self) -> int:
        return self.batch * self.rows.size * self.columns.size

    @property
    def positions(self) -> int:
        return self.batch * self.rows.outputs * self.columns.outputs

    @property
    def is_padded(self) -> bool:
        return self.rows.is_padded or self.columns.is_padded
