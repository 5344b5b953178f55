"""The operators of sound and vibration. A complex number is a last axis of two elements."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.operators import Move, Operator
from tensorkiln.tensors import Array


@dataclass(frozen=True, eq=False)
class Frames(Move):
    """Makes two axes of one: `count` runs of `size` elements, which start `step` apart."""

    axis: int
    count: int
    size: int
    step: int
    start: int = 0

    @property
    def places(self) -> Array:
        return self.start + self.step * np.arange(self.count)[:, None] + np.arange(self.size)

    def in_numpy(self, *inputs: Array) -> Array:
        return inputs[0].take(self.places, self.axis)


def reflected(index: Expr, length: int) -> Expr:
    """Maps an index in the padding into the signal, as NumPy's mode "reflect" does."""
    return tirx.min(tirx.max(index, 0 - index), 2 * (length - 1) - index)


@dataclass(frozen=True, eq=False)
class Mirror(Move):
    """Continues each row at both ends with its mirror image, as a centred spectrogram does."""

    before: int
    after: int


@dataclass(frozen=True, eq=False)
class Fourier(Operator):
    """The discrete Fourier transform of each row.

    Real rows have an even length, and their spectra stop at the middle bin. In float the inverse
    divides by the length. In integers both directions do, and round as TensorFlow Lite Micro does.
    """

    length: int
    is_real: bool
    is_inverse: bool = False


@dataclass(frozen=True, eq=False)
class ApplyWindow(Operator):
    """Takes int16 rows and a window. Their product is shifted down, and saturates."""

    shift: int


@dataclass(frozen=True, eq=False)
class AutoScale(Operator):
    """Gives an int16 vector doubled as often as it fits, and how often that was."""


@dataclass(frozen=True, eq=False)
class FilterBank(Operator):
    """Takes energies in uint32 and weights as [channel, bin]. Its sums wrap in uint64."""


@dataclass(frozen=True, eq=False)
class IntegerRoot(Operator):
    """Takes uint64 values, and the bits by which their rounded square roots are shifted down."""


@dataclass(frozen=True, eq=False)
class NoiseReduction(Operator):
    """Takes channels and a running mean of each. Gives what rises above it, and the new mean."""

    gains: tuple[int, int]  # on the input, for even and for odd channels
    decays: tuple[int, int]  # on the mean
    floor: int  # the share of the input that always remains
    fraction_bits: int  # of those three
    mean_bits: int  # the mean's own fraction
    caps_mean: bool  # at the input


@dataclass(frozen=True, eq=False)
class GainControl(Operator):
    """Per-channel energy normalization. Takes channels, their noise, and a table of gains."""

    shift: int


@dataclass(frozen=True, eq=False)
class IntegerLog(Operator):
    """scale * ln(x * 2^bits) of uint32 values, as int16."""

    scale: int
    bits: int


@dataclass(frozen=True, eq=False)
class OverlapAdd(Operator):
    """Takes [signal, frame, sample], and the sums that earlier frames left as [signal, sample].

    Gives the `step` samples that each frame completes, and the sums that are left now.
    """

    step: int
