"""Kernels for sound and vibration, in plain C99."""

from collections.abc import Mapping, Sequence

from tensorkiln.compiler.ir.layers import Layer
from tensorkiln.compiler.ir.signal_layers import Banded, Fft, OverlappedSum, Peak
from tensorkiln.compiler.kernels.cost import loop_cycles
from tensorkiln.compiler.kernels.family import Generator, only
from tensorkiln.compiler.kernels.signals.fft import fft
from tensorkiln.compiler.kernels.signals.sums import banded, overlapped_sum, peak
from tensorkiln.hardware import Hardware


def _cycles(layer: Layer, hardware: Hardware) -> float:
    source = layer.operands[0]
    return loop_cycles(hardware, layer.multiply_adds or source.count, 2, source.dtype)


GENERATORS: Mapping[type[Layer], Sequence[Generator]] = {
    Banded: [only("portable", banded, _cycles)],
    Fft: [only("portable", fft, _cycles)],
    OverlappedSum: [only("portable", overlapped_sum, _cycles)],
    Peak: [only("portable", peak, _cycles)],
}
