"""The custom operators of TensorFlow Lite Micro's Signal library.

They compute on codes, and pay no heed to a scale. Where the reference leaves an output unwritten,
ours is what it would be in memory of its own: zero, or else as it was last written.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from tensorkiln.compiler.importers import spectra
from tensorkiln.compiler.importers.tflite.reader import FileOperator
from tensorkiln.compiler.importers.tflite.scope import Converter, Scope, known
from tensorkiln.compiler.ir import signals
from tensorkiln.compiler.ir.graph import Expr, Tensor, refusing, require
from tensorkiln.compiler.ir.operators import Operator
from tensorkiln.compiler.tvm_adapter import ops
from tensorkiln.compiler.tvm_adapter.bridge import emit

_MOST = 2**31 - 1
_OUTSIDE = "a channel reaches outside the input or the weights"
_GAINS = 125  # a value for 0, 1 and 2, and a parabola for each further bit of the noise


class _Call:
    def __init__(self, scope: Scope, op: FileOperator, types: str) -> None:
        """`types` has a word for each input, with a bar between the types that it may have."""
        self.scope, self.op, self.builder = scope, op, scope.builder
        allowed, found = types.split(), [tensor.dtype for tensor in op.inputs]
        fits = len(found) == len(allowed) and all(
            dtype in word.split("|") for dtype, word in zip(found, allowed, strict=True)
        )
        wanted = ", ".join(allowed).replace("|", " or ")
        require(fits, f"it takes {wanted}, not {', '.join(found)}")
        self.inputs = [self.builder.codes(scope[tensor]) for tensor in op.inputs]
        self.source = self.inputs[0]
        require(self.source.shape and self.source.count, "its input needs an axis and elements")

    def setting(self, name: str, least: int = 0, most: int = _MOST) -> int:
        with refusing(f"its setting {name} is missing"):
            value = int(flexbuffers.Loads(self.op.table.CustomOptionsAsNumpy().tobytes())[name])
        require(least <= value <= most, f"its {name} is {value}, not from {least} to {most}")
        return value

    def state(self, role: str, initial: Any) -> Tensor:
        """As the run finds it."""
        initial = np.asarray(initial)
        if not initial.size:
            return Tensor.constant(initial)
        self.scope.initial[key := (self.op.origin, role)] = initial
        return self.scope.read(key, Tensor(initial.dtype.name, initial.shape))

    def keep(self, role: str, value: Tensor) -> None:
        if value.count:
            self.scope.latest[self.op.origin, role] = value

    def compute(self, operator: Operator, inputs: list[Tensor], dtype: str) -> Tensor:
        return self.builder.add(operator, inputs, Tensor(dtype, inputs[0].shape))

    def after_history(self, length: int) -> Tensor:
        """Each row of the input, behind the samples that came before it."""
        *signals, samples = self.source.shape
        if not length:
            return self.source
        history = self.state("history", np.zeros((*signals, length), np.int16))
        joined = self.builder.concatenate([history, self.source], -1)
        self.keep("history", self.builder.along(joined, -1, range(samples, samples + length)))
        return joined


def _number(value: int, dtype: str = "int32") -> Expr:
    return ops.const(value, dtype)


def _delay(call: _Call) -> Tensor:
    joined = call.after_history(call.setting("delay_length"))
    return call.builder.along(joined, -1, range(call.source.shape[-1]))


def _framer(call: _Call) -> list[Tensor]:
    """Without prefill, frames are valid once whole steps have brought enough samples."""
    size, step = call.setting("frame_size", 1), call.setting("frame_step", 1)
    count, rest = divmod(call.source.shape[-1], step)
    require(not rest, "the length of its input must be a multiple of frame_step")
    is_prefilled = call.setting("prefill")
    require(size >= step or not is_prefilled, "with prefill, frame_step may not exceed frame_size")
    early = 0 if is_prefilled else (size - 1) // step
    joined = call.after_history(size - step if is_prefilled else early * step)
    cut = signals.Frames(len(joined.shape) - 1, count, size, step)
    frames = spectra.framed(call.builder, joined, cut)
    if not early:
        return [frames, Tensor.constant(True)]

    def once_filled(frames: Expr, missing: Expr, numbers: Expr) -> list[Expr]:
        return [
            ops.where(ops.less(numbers, missing), _number(0, "int16"), frames),
            ops.equal(missing, _number(0)),
            ops.maximum(missing - _number(count), _number(0)),
        ]

    numbers = Tensor.constant(np.arange(count, dtype=np.int32)[:, None])
    missing = call.state("missing", np.int32(early))
    frames, is_valid, missing = emit(call.builder, once_filled, frames, missing, numbers)
    call.keep("missing", missing)
    return [frames, is_valid]


def _stacker(call: _Call) -> list[Tensor]:
    """The first frame stands in for all that would have come before it."""
    builder, channels = call.builder, call.setting("num_channels", 1)
    left, right = call.setting("stacker_left_context"), call.setting("stacker_right_context")
    step = call.setting("stacker_step", 1, left + right + 1)
    require(call.source.count == channels, "its input must have num_channels elements")
    stack = frame = builder.reshape(call.source, (1, channels))
    if earlier := left + right:
        history = call.state("history", np.zeros((earlier, channels), np.int16))
        if left:
            history = emit(builder, ops.where, call.state("started", False), history, frame)
            call.keep("started", Tensor.constant(True))
        stack = builder.concatenate([history, frame], 0)
        call.keep("history", builder.along(stack, 0, range(1, earlier + 1)))
    stack = builder.reshape(stack, (stack.count,))
    if step == 1 and not right:
        return [stack, Tensor.constant(True)]

    def when_due(stack: Expr, wait: Expr, held: Expr) -> list[Expr]:
        is_due = ops.bound(ops.equal(wait, _number(0)))
        following = ops.where(is_due, _number(step), wait) - _number(1)
        return [ops.where(is_due, stack, held), is_due, following]

    zeros = np.zeros(stack.shape, np.int16)
    held = call.state("held", zeros) if step > 1 else Tensor.constant(np.int16(0))
    stack, is_due, wait = emit(builder, when_due, stack, call.state("wait", np.int32(right)), held)
    call.keep("wait", wait)
    if step > 1:
        call.keep("held", stack)
    return [stack, is_due]


def _overlap_add(call: _Call) -> Tensor:
    require(len(call.source.shape) > 1, "its input must be [..., frame, sample]")
    (*outer, frames, size), dtype = call.source.shape, call.source.dtype
    step = call.setting("frame_step", 1, size)
    source = call.builder.reshape(call.source, (math.prod(outer), frames, size))
    if step == size:
        return call.builder.reshape(source, (*outer, frames * step))
    pending = call.state("sums", np.zeros((math.prod(outer), size - step), dtype))
    results = Tensor(dtype, (*outer, frames * step)), pending.like()
    call.builder.add(signals.OverlapAdd(step), [source, pending], *results)
    call.keep("sums", results[1])
    return results[0]


def _window(call: _Call) -> Tensor:
    source, weights = call.inputs
    fits = len(weights.shape) == 1 and weights.count and source.count % weights.count == 0
    require(fits, "its weights do not match the input")
    rows = call.builder.reshape(source, (source.count // weights.count, weights.count))
    result = call.compute(
        signals.ApplyWindow(call.setting("shift", 0, 31)), [rows, weights], "int16"
    )
    return call.builder.reshape(result, source.shape)


def _auto_scale(call: _Call) -> list[Tensor]:
    results = [call.source.like(), Tensor("int32", ())]
    call.builder.add(signals.AutoScale(), call.inputs, *results)
    return results


def _fft_length(call: _Call) -> int:
    length = call.setting("fft_length", 2)
    is_smooth = length > 2 and length % 2 == 0 and 30**31 % length == 0
    require(
        is_smooth or call.source.is_float,
        f"TensorFlow Lite Micro defines no integer transform of length {length}; "
        "take an even one from 4 on, with no prime factor above 5",
    )
    return length


def _rfft(call: _Call) -> Tensor:
    length = _fft_length(call)
    require(call.source.shape[-1] <= length, "its input is longer than fft_length")
    bins = spectra.real_transform(call.builder, call.source, length)
    return call.builder.reshape(bins, (*bins.shape[:-2], 2 * bins.shape[-2]))


def _irfft(call: _Call) -> Tensor:
    length, (*rows, width) = _fft_length(call), call.source.shape
    require(width == length // 2 * 2 + 2, "its input must have fft_length / 2 + 1 complex bins")
    bins = call.builder.reshape(call.source, (*rows, width // 2, 2))
    return spectra.inverse_real_transform(call.builder, bins, length)


def _energy(call: _Call) -> Tensor:
    builder, bins, outputs = call.builder, call.source.count // 2, math.prod(call.op.result.shape)
    stop = call.setting("end_index", 1, min(bins, outputs))
    start = call.setting("start_index", 0, stop - 1)

    def compute(pairs: Expr) -> Expr:
        squares = ops.square(ops.astype(pairs, "int32"))
        return ops.sum(ops.astype(squares, "uint32"), -1)

    used = builder.along(call.source, 0, range(2 * start, 2 * stop))
    energies = emit(builder, compute, builder.reshape(used, (stop - start, 2)))
    return builder.pad(energies, [(start, outputs - stop)], 0)


def _filter_bank(call: _Call) -> Tensor:
    """A run of bins has weights for the channel before its own number, and others for that one."""
    channels, bins = call.setting("num_channels", 1, 2**15), call.source.count
    falling, rising, *runs = (known(tensor).ravel() for tensor in call.op.inputs[1:])
    require(min(map(len, runs)) > channels, "its tables must have num_channels + 1 entries")
    matrix = np.zeros((channels + 2, bins), np.int32)
    for run, (first_bin, first, width) in enumerate(
        np.transpose([r[: channels + 1] for r in runs])
    ):
        for row, table in ((run, falling), (run + 1, rising)):
            weights = np.trim_zeros(table[first:][: max(width, 0)], "b")
            is_inside = min(first_bin, first) >= 0 and len(table[first:]) >= width
            require(is_inside and len(matrix[row, first_bin:]) >= len(weights), _OUTSIDE)
            matrix[row, first_bin:][: len(weights)] += weights
    inputs = [call.source, Tensor.constant(matrix[1:-1])]
    return call.builder.add(signals.FilterBank(), inputs, Tensor("uint64", (channels,)))


def _square_root(call: _Call) -> Tensor:
    return call.compute(signals.IntegerRoot(), call.inputs, "uint32")


def _spectral_subtraction(call: _Call) -> list[Tensor]:
    setting = call.setting
    fits = call.source.shape == (setting("num_channels"),)
    require(fits, "its input must have num_channels elements")
    reduction = signals.NoiseReduction(
        (setting("smoothing"), setting("alternate_smoothing")),
        (setting("one_minus_smoothing"), setting("alternate_one_minus_smoothing")),
        setting("min_signal_remaining"),
        setting("spectral_subtraction_bits", 0, 63),
        setting("smoothing_bits", 0, 31),
        bool(setting("clamping")),
    )
    noise = call.state("noise", np.zeros(call.source.shape, np.uint32))
    results = [noise.like(), noise.like()]
    call.builder.add(reduction, [call.source, noise], *results)
    call.keep("noise", results[1])
    return results


def _pcan(call: _Call) -> Tensor:
    source, noise, gains = call.inputs
    require(source.shape == noise.shape, "it needs one noise estimate for each channel")
    require(gains.known.size >= _GAINS, f"its table of gains must have {_GAINS} entries")
    control = signals.GainControl(call.setting("snr_shift", 0, 63))
    return call.compute(control, call.inputs, "uint32")


def _log(call: _Call) -> Tensor:
    log = signals.IntegerLog(
        call.setting("output_scale"), call.setting("input_correction_bits", 0, 31)
    )
    return call.compute(log, call.inputs, "int16")


def _converted(convert: Callable[[_Call], Any], types: str, scope: Scope, op: FileOperator) -> Any:
    return convert(_Call(scope, op, types))


CONVERTERS: dict[str, Converter] = {
    f"Signal{kind}": partial(_converted, convert, types)
    for kind, convert, types in (
        ("Delay", _delay, "int16"),
        ("Energy", _energy, "int16"),
        ("FftAutoScale", _auto_scale, "int16"),
        ("FilterBank", _filter_bank, "uint32 int16 int16 int16 int16 int16"),
        ("FilterBankLog", _log, "uint32"),
        ("FilterBankSpectralSubtraction", _spectral_subtraction, "uint32"),
        ("FilterBankSquareRoot", _square_root, "uint64 int32"),
        ("Framer", _framer, "int16"),
        ("Irfft", _irfft, "int16|int32|float32"),
        ("OverlapAdd", _overlap_add, "int16|float32"),
        ("PCAN", _pcan, "uint32 uint32 int16"),
        ("Rfft", _rfft, "int16|int32|float32"),
        ("Stacker", _stacker, "int16"),
        ("Window", _window, "int16 int16"),
    )
}
