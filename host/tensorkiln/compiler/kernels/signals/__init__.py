"""Kernels for sound and vibration, in plain C99."""

from collections.abc import Mapping, Sequence

from tensorkiln.compiler.ir.layers import Layer
from tensorkiln.compiler.ir.signal_layers import Banded, Fft, OverlappedSum, Peak
from tensorkiln.compiler.kernels.selection.family import Generator, only
from tensorkiln.compiler.kernels.signals.fft import fft
from tensorkiln.compiler.kernels.signals.sums import banded, overlapped_sum, peak

GENERATORS: Mapping[type[Layer], Sequence[Generator]] = {
    Banded: [only("portable", banded)],
    Fft: [only("portable", fft)],
    OverlappedSum: [only("portable", overlapped_sum)],
    Peak: [only("portable", peak)],
}
