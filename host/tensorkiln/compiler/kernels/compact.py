"""Float weights that take less flash than float32, and are widened as the kernel reads them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.compiler.importers.graph import Expr, Graph
from tensorkiln.compiler.importers.layers import FloatConv
from tensorkiln.compiler.kernels.program import Helper, Parameter
from tensorkiln.errors import UnsupportedError
from tensorkiln.tensors import Array

WIDENERS = {
    "bfloat16": Helper(
        "from_bfloat16",
        """\
$inline float $self(uint16_t bits) {
    const uint32_t word = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
}""",
    ),
    "float16": Helper(
        "from_float16",
        """\
/* For finite values. Subnormals come from an integer, in case the FPU flushes its own to zero. */
$inline float $self(uint16_t bits) {
    const uint32_t size = bits & 0x7fffu, word = (size << 13) + (112u << 23);
    float value;
    memcpy(&value, &word, sizeof value);
    if (size < 0x400) value = (float)size * 0x1p-24f;
    return bits & 0x8000u ? -value : value;
}""",
    ),
}


@dataclass(frozen=True)
class Compact:
    data: Array  # in a 16-bit float type, or in int8 with scales
    scales: Array | None = None
    run: int = 1  # of consecutive elements that share a scale


class WeightStorage:
    """Chooses each constant's form. Folding may have transposed what the file held, so the file's
    own form is found again by trying, and used only if it gives back every bit."""

    def __init__(self, graph: Graph, requested: str | None) -> None:
        self._graph, self._requested = graph, requested

    def compact(self, data: Array) -> Compact | None:
        is_matrix = sum(size > 1 for size in data.shape) > 1 or data.size >= 1024
        if data.dtype != np.float32 or not is_matrix:  # biases are few, and want their precision
            return None
        if found := self._as_int8(data):
            return found
        with np.errstate(over="ignore"):
            small = data.astype(ml_dtypes.bfloat16 if self._requested == "bfloat16" else np.float16)
        beyond = data[~np.isfinite(small.astype(np.float32))]
        if self._requested and np.isfinite(beyond).any():
            weight = beyond[np.isfinite(beyond)][0]
            raise UnsupportedError(f"{self._requested} cannot hold its weight {weight:g}")
        is_exact = self._graph.has_float16_weights and np.array_equal(small, data)
        return Compact(small) if (self._requested or is_exact) and not beyond.size else None

    def compact_layer(self, layer: FloatConv) -> FloatConv:
        form = self.compact(layer.weights.reshape(layer.filters, -1))
        if not form:
            return layer
        weights = form.data.reshape(layer.weights.shape)
        if form.scales is None:
            return replace(layer, weights=weights)
        owners = np.arange(weights.size) // form.run % form.scales.size
        scales = form.scales[owners].reshape(layer.filters, -1)
        is_by_filter = np.all(scales == scales[:, :1])
        return replace(layer, weights=weights, scales=scales[:, 0]) if is_by_filter else layer

    def _as_int8(self, data: Array) -> Compact | None:
        for scales in self._graph.weight_scales:
            for run in {math.prod(data.shape[axis:]) for axis in range(data.ndim + 1)}:
                if data.size % (run * scales.size) == 0 and scales.all():
                    grid = data.reshape(-1, scales.size, run)
                    codes = np.rint(grid / scales[:, None]).clip(-128, 127).astype(np.int8)
                    if np.array_equal(codes.astype(np.float32) * scales[:, None], grid):
                        return Compact(codes.reshape(data.shape), scales, run)
        return None


def read_compactly(
    function: Any, forms: Mapping[int, Compact]
) -> tuple[Any, tuple[Parameter, ...], tuple[Helper, ...]]:
    """Also returns the scales, which become further parameters, and the helpers."""
    parameters, scale_arrays = list(function.params), []
    readers: dict[Expr, tuple[Compact, Expr, Expr]] = {}
    for index, form in forms.items():
        old, dtype = parameters[index], "uint16" if form.scales is None else "int8"
        parameters[index], scales = tirx.decl_buffer(old.shape, dtype, old.name, layout=None), None
        if form.scales is not None:
            scales = tirx.decl_buffer(form.scales.shape, "float32", "scales", layout=None)
            parameters.append(scales)
            scale_arrays.append(Parameter("scales", form.scales))
        readers[old] = form, parameters[index], scales

    def widened(load: Any) -> Expr:
        if load.source not in readers:
            return load
        form, buffer, scales = readers[load.source]
        stored = tirx.BufferLoad(buffer, load.indices)
        if form.scales is None:
            return tirx.call_extern("float32", WIDENERS[form.data.dtype.name].key, stored)
        flat = 0
        for index, size in zip(load.indices, form.data.shape, strict=True):
            flat = flat * size + index
        return stored.astype("float32") * scales[flat // form.run % form.scales.size]

    body = tvm_ffi.structural_map(function.body, (tvm.ir.TensorLoad, widened))
    rewritten = tirx.PrimFunc(parameters, body, attrs=function.attrs)
    return rewritten, tuple(scale_arrays), tuple(WIDENERS.values())
