"""Average and max pooling, over the part of each window that is inside the image."""

from collections.abc import Callable, Iterator

from tvm import tirx

from tensorkiln.compiler.ir.formula import clamp, mean
from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.layers import PixelSum
from tensorkiln.compiler.ir.window_layers import Pool
from tensorkiln.compiler.ir.windows import Axis
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.loops.windows import each_position, origin, pixel_offset
from tensorkiln.compiler.kernels.program import Candidate, Helper, Kernel, schedule_key
from tensorkiln.compiler.kernels.selection.estimates import estimated
from tensorkiln.compiler.kernels.selection.family import Generator
from tensorkiln.machine import Machine

# Takes a window's first pixel, its output, and the height and the width of what it covers.
WindowEmitter = Callable[[KernelBuilder, Place, Place, Expr, Expr], None]


def pool(layer: Pool) -> Kernel:
    window, is_max = layer.window, layer.reduction == "max"
    dtype = "float32" if layer.dtype == "float32" else "int32"

    def emit(k: KernelBuilder, source: Place, output: Place, height: Expr, width: Expr) -> None:
        for block, count in k.in_blocks("block", window.channels, 4):
            name, initial = ("largest", layer.limits[0]) if is_max else ("sum", 0)
            values = [k.variable(name, initial, dtype) for _ in range(count)]
            with k.loop("ky", height) as ky, k.loop("kx", width) as kx:
                for lane, value in enumerate(values):
                    x = source[pixel_offset(window, 0, ky, kx) + 4 * block + lane].astype(dtype)
                    k.store(value, 0, tirx.max(value[0], x) if is_max else value[0] + x)
            taps = window.taps if layer.counts_padding else height * width
            for lane, value in enumerate(values):
                pooled = value[0] if is_max else k.let("mean", mean(value[0], taps))
                k.put(output + 4 * block + lane, clamp(pooled, *layer.limits))

    return _by_windows(layer, emit, "portable")


def pixel_sum(layer: PixelSum) -> Kernel:
    k, dtype = KernelBuilder(), layer.results[0].dtype
    source, sums = k.tensors(layer)
    for block, count in k.in_blocks("block", layer.channels, 4):
        lanes = [4 * block + lane for lane in range(count)]
        totals = [k.variable("sum", sums[c] if layer.accumulates else 0, dtype) for c in lanes]
        with k.loop("pixel", layer.pixels) as pixel:
            for c, total in zip(lanes, totals, strict=True):
                k.store(total, 0, total[0] + source[pixel * layer.channels + c].astype(dtype))
        for c, total in zip(lanes, totals, strict=True):
            k.put(sums + c, total[0])
    return k.finish("sum", "portable")


def lane_pool(reduction: str, lanes: int, reduce: Helper) -> Generator:
    """By a helper that takes a window of so many channels. It gives maxima, or sums in int16."""

    def generate(layer: Pool, machine: Machine) -> Iterator[Candidate]:
        window, method = layer.window, f"{lanes} channels at a time"
        steps = window.columns.size * window.channels, window.channels

        def emit(k: KernelBuilder, source: Place, output: Place, height: Expr, width: Expr) -> None:
            with k.loop("block", -(-window.channels // lanes)) as block:
                first = block * lanes
                if window.channels % lanes:  # the last block overlaps the one before it
                    first = k.let("first", tirx.min(first, window.channels - lanes))
                is_max = reduction == "max"
                to = output + first if is_max else Place(k.scratch("sums", "int16", lanes))
                k.call(reduce, (source + first).pointer(), to.pointer(lanes), height, width, *steps)
                for lane in () if is_max else k.unrolled("lane", lanes, by=4):
                    pooled = k.let("mean", mean(wide(to[lane]), height * width))
                    k.put(output + first + lane, clamp(pooled, *layer.limits))

        is_unlimited = layer.dtype == "int8" and tuple(map(int, layer.limits)) == (-128, 127)
        is_fit = is_unlimited if reduction == "max" else window.taps <= 256
        if (
            is_fit
            and (layer.reduction, layer.dtype) == (reduction, "int8")
            and window.channels >= lanes
        ):
            key = schedule_key("lanes", channels=lanes)
            scratch = 0 if reduction == "max" else 2 * lanes
            yield estimated(key, lambda: _by_windows(layer, emit, method), machine, scratch)

    return generate


def _by_windows(layer: Pool, emit: WindowEmitter, method: str) -> Kernel:
    k, window = KernelBuilder(), layer.window
    source, result = k.tensors(layer)
    for at, index in each_position(k, window):
        top, height = _covered(k, window.rows, at.y, "top", "height")
        left, width = _covered(k, window.columns, at.x, "left", "width")
        first = source + pixel_offset(window, at.image, top, left)
        emit(k, first, result + index * layer.output_step, height, width)
    return k.finish(f"{layer.reduction}_pool", method)


def _covered(k: KernelBuilder, axis: Axis, output: Expr, *names: str) -> tuple[Expr, Expr]:
    """The first coordinate that the window covers, and how many."""
    start = origin(axis, output)
    if not axis.is_padded:
        return start, axis.taps
    first = k.let(names[0], tirx.max(start, 0))
    return first, k.let(names[1], tirx.min(start + axis.taps, axis.size) - first)
