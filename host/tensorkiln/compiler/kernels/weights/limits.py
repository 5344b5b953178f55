"""An activation's limits, for a layer whose parameters can be replaced.

After calibration they are nearly always the range of the type, to which kernels saturate anyway.
So the kernel is made for that range, and a second pass clamps its output if the limits are tighter.
"""

from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.formula import clamp
from tensorkiln.compiler.ir.layers import TabledAdd
from tensorkiln.compiler.ir.trained import Trained
from tensorkiln.compiler.ir.window_layers import Conv
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, wide
from tensorkiln.compiler.kernels.program import Candidate, Kernel

Limited = Conv | TabledAdd


def unlimited(layer: Limited) -> Limited:
    codes = np.iinfo(layer.output.dtype)
    return replace(layer, output=replace(layer.output, low=int(codes.min), high=int(codes.max)))


def limited_afterwards(candidate: Candidate, layer: Limited) -> Candidate:
    return replace(candidate, build=lambda: _with_second_pass(candidate.kernel, layer))


def _with_second_pass(kernel: Kernel, layer: Limited) -> Kernel:
    k, output, ends = KernelBuilder(), kernel.function.params[len(layer.operands)], unlimited(layer)
    low = k.let("low", tirx.convert(Trained(int(layer.output.low))))
    high = k.let("high", tirx.convert(Trained(int(layer.output.high))))
    runs, length, pitch = 1, layer.results[0].count, 0
    if isinstance(layer, Conv) and layer.pitch:
        runs, length, pitch = layer.window.positions, layer.filters, layer.pitch

    def limit() -> None:
        with k.loop("pixel", runs) as pixel, k.loop("i", length) as i:
            k.store(output, pixel * pitch + i, clamp(wide(output[pixel * pitch + i]), low, high))

    k.either([tirx.any(low > ends.output.low, high < ends.output.high)], limit, lambda: None)
    second, first = k.finish("", ""), kernel.function
    body = tirx.stmt_seq(first.body, second.function.body)
    function = tirx.PrimFunc([*first.params, *second.function.params], body)
    return replace(kernel, function=function, own=kernel.own + second.own)
