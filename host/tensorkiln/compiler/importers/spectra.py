"""Frames and Fourier transforms, as both formats have them."""

import numpy as np

from tensorkiln.compiler.ir import signals
from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Tensor, axis_of, require
from tensorkiln.compiler.ir.operators import Pointwise


def framed(builder: Builder, source: Tensor, frames: signals.Frames) -> Tensor:
    before, after = source.shape[: frames.axis], source.shape[frames.axis + 1 :]
    shape = (*before, frames.count, frames.size, *after)
    if frames.count > 1 and frames.step != frames.size:
        return builder.on_codes(frames, [source], source.like(shape))
    whole = range(frames.start, frames.start + frames.count * frames.size)
    return builder.reshape(builder.along(source, frames.axis, whole), shape)


def gathered_frames(builder: Builder, source: Tensor, places: Tensor, axis: int) -> Tensor | None:
    """For a gather that only cuts frames, which is how exporters write that."""
    if places.data is None or len(places.shape) != 2 or min(places.shape) < 2:
        return None
    axis, (count, size) = axis_of(source.shape, axis), places.shape
    first, second = places.data[:2, 0].tolist()
    frames = signals.Frames(axis, count, size, second - first, first)
    is_inside = 0 <= first < second and places.data.max() < source.shape[axis]
    is_alike = is_inside and np.array_equal(places.data, frames.places)
    return framed(builder, source, frames) if is_alike else None


def resized(builder: Builder, value: Tensor, axis: int, length: int) -> Tensor:
    """Cut off, or filled up with zeros."""
    widths = [(0, 0)] * len(value.shape)
    widths[axis] = (0, max(length - value.shape[axis], 0))
    return builder.along(builder.pad(value, widths, 0), axis, range(length))


def part(builder: Builder, pairs: Tensor, index: int) -> Tensor:
    """The real part for 0, and the imaginary one for 1."""
    return builder.reshape(builder.along(pairs, -1, range(index, index + 1)), pairs.shape[:-1])


def as_complex(builder: Builder, reals: Tensor) -> Tensor:
    return resized(builder, builder.reshape(reals, (*reals.shape, 1)), -1, 2)


def complex_transform(builder: Builder, rows: Tensor, length: int, is_inverse: bool) -> Tensor:
    rows = resized(builder, rows, -2, _checked(rows, length))
    return builder.on_codes(signals.Fourier(length, False, is_inverse), [rows], rows.like())


def real_transform(builder: Builder, rows: Tensor, length: int) -> Tensor:
    """The spectrum of each row, up to its middle bin."""
    rows, bins = resized(builder, rows, -1, _checked(rows, length)), length // 2 + 1
    if length % 2:
        whole = complex_transform(builder, as_complex(builder, rows), length, is_inverse=False)
        return builder.along(whole, -2, range(bins))
    result = Tensor(rows.dtype, (*rows.shape[:-1], bins, 2))
    return builder.on_codes(signals.Fourier(length, is_real=True), [rows], result)


def inverse_real_transform(builder: Builder, spectra: Tensor, length: int) -> Tensor:
    spectra = resized(builder, spectra, -2, _checked(spectra, length) // 2 + 1)
    if length % 2:  # each bin but the first stands for its mirror image too
        shares = Tensor.constant(np.array([[1]] + [[2]] * (length // 2), spectra.dtype))
        doubled = builder.on_codes(Pointwise("multiply"), [spectra, shares], spectra.like())
        return part(builder, complex_transform(builder, doubled, length, is_inverse=True), 0)
    result = Tensor(spectra.dtype, (*spectra.shape[:-2], length))
    return builder.on_codes(signals.Fourier(length, True, is_inverse=True), [spectra], result)


def _checked(rows: Tensor, length: int) -> int:
    require(length > 0 and rows.count, "its input and the transform's length must not be empty")
    return length
