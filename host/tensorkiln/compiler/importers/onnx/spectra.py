"""DFT and STFT. Windows and mel matrices are constants, which fold before they get here."""

from collections.abc import Callable
from typing import Any

from tensorkiln.compiler.importers import spectra
from tensorkiln.compiler.importers.onnx.converters import Call
from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Tensor, require
from tensorkiln.compiler.ir.operators import Pointwise
from tensorkiln.compiler.ir.signals import Frames
from tensorkiln.errors import UnsupportedError


def _setting(call: Call, index: int, default: int) -> int:
    return int(given.known.item()) if (given := call.given(index)) else default


def _transform(
    builder: Builder, rows: Tensor, length: int, is_onesided: bool, is_inverse: bool
) -> Tensor:
    """The last axis has one element for real numbers, and two for complex ones."""
    require(rows.shape[-1] in (1, 2), "the last axis of its input must have 1 or 2 elements")
    is_real = rows.shape[-1] == 1
    if is_onesided and is_inverse:
        require(not is_real, "a one-sided inverse needs complex input")
        signal = spectra.inverse_real_transform(builder, rows, length)
        return builder.reshape(signal, (*signal.shape, 1))
    if is_onesided:
        require(is_real, "a one-sided transform needs real input")
        return spectra.real_transform(builder, spectra.part(builder, rows, 0), length)
    return spectra.complex_transform(
        builder, spectra.resized(builder, rows, -1, 2), length, is_inverse
    )


def _dft(call: Call) -> Tensor:
    source, builder, get = call.inputs[0], call.builder, call.attributes.get
    rank, axis = len(source.shape), _setting(call, 2, get("axis", 1 if call.opset < 20 else -2))
    require(-rank <= axis < rank - 1 and axis != -1, f"its input has no signal on axis {axis}")
    order = list(range(rank))
    order[axis], order[-2] = order[-2], order[axis]
    is_onesided, is_inverse, size = get("onesided", 0), get("inverse", 0), source.shape[axis]
    length = _setting(call, 1, 2 * (size - 1) if is_onesided and is_inverse else size)
    rows = builder.transpose(source, order)
    return builder.transpose(_transform(builder, rows, length, is_onesided, is_inverse), order)


def _stft(call: Call) -> Tensor:
    signal, window, builder = call.inputs[0], call.given(2), call.builder
    require(len(signal.shape) in (2, 3), "its signal must be [batch, time, 1 or 2]")
    (batch, samples, *parts), step = signal.shape, _setting(call, 1, 0)
    size = _setting(call, 3, window.count if window else samples)
    require(step > 0 and 0 < size <= samples, "its frames must advance, and fit in the signal")
    signal = builder.reshape(signal, (batch, samples, *(parts or [1])))  # PyTorch omits the last
    rows = spectra.framed(builder, signal, Frames(1, (samples - size) // step + 1, size, step))
    if window:
        require(window.count == size, "its window must be as long as a frame")
        column = builder.reshape(window, (size, 1))
        rows = builder.on_codes(Pointwise("multiply"), [rows, column], rows.like())
    is_onesided = call.attributes.get("onesided", 1) and signal.shape[-1] == 1
    return _transform(builder, rows, size, is_onesided, is_inverse=False)


def _unknown_table(call: Call) -> None:
    raise UnsupportedError("its sizes and settings must be constants")


TABLES = ("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix")
TRANSFORMS = {"DFT": _dft, "STFT": _stft}
CONVERTERS: dict[str, Callable[[Call], Any]] = {
    **TRANSFORMS,
    **dict.fromkeys(TABLES, _unknown_table),
}
