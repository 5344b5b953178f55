"""Resize and Upsample, one axis after another.

TVM takes the ratio from the rounded sizes, where ONNX takes the scale as given, and it knows only
the newest form.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from tensorkiln.compiler.importers.onnx.expansions import attributes_of
from tensorkiln.compiler.ir.builder import Builder
from tensorkiln.compiler.ir.graph import Tensor, require
from tensorkiln.compiler.tvm_adapter.bridge import emit
from tensorkiln.model_file import MAX_ELEMENTS
from tensorkiln.tensors import Array

RESIZES = ("Resize", "Upsample")
_TRANSFORMS = (
    b"align_corners",
    b"asymmetric",
    b"half_pixel",
    b"pytorch_half_pixel",
    b"tf_half_pixel_for_nn",
)
_ROUNDINGS: dict[bytes, Callable[[Array], Array]] = {
    b"ceil": np.ceil,
    b"floor": np.floor,
    b"round_prefer_ceil": lambda places: np.floor(places + 0.5),
    b"round_prefer_floor": lambda places: np.ceil(places - 0.5),
}


def resized(
    builder: Builder, node: onnx.NodeProto, inputs: list[Tensor], opset: int
) -> Tensor | None:
    """None for the modes that are left to TVM."""
    attributes, value, is_old = attributes_of(node), inputs[0], opset < 11
    shape, mode = value.shape, attributes.get("mode", b"nearest")
    default = b"asymmetric" if is_old else b"half_pixel"
    transform = attributes.get("coordinate_transformation_mode", default)
    scales, sizes = _scales_and_sizes(attributes, inputs, is_old)
    is_ours = (
        (mode == b"nearest" or (mode == b"linear" and "float" in value.dtype))
        and transform in _TRANSFORMS
        and not attributes.get("antialias")
        and attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    )
    # With aligned corners, ONNX and ONNX Runtime disagree on a size that was rounded.
    if not is_ours or transform == b"align_corners":
        is_whole = np.allclose(scales * np.array(shape), sizes, 1e-6, 0)
        require(is_whole, "in this mode, scales must give whole sizes")
    if not is_ours:
        return None
    for axis, (old, new, scale) in enumerate(zip(shape, sizes.tolist(), scales, strict=True)):
        if old == new and scale == 1:
            continue
        places = _places(transform, old, new, scale).clip(0, old - 1)
        if mode == b"nearest":
            usual = (b"ceil" if scale < 1 else b"floor") if is_old else b"round_prefer_floor"
            nearest = _ROUNDINGS[attributes.get("nearest_mode", usual)](places)
            value = builder.take(value, nearest, axis)
            continue
        shares = (places % 1).astype(value.dtype).reshape(-1, *[1] * (len(shape) - axis - 1))
        low, high = (builder.take(value, side(places), axis) for side in (np.floor, np.ceil))
        weights = map(Tensor.constant, (1 - shares, shares))
        value = emit(builder, lambda a, b, p, q: a * p + b * q, low, high, *weights)
    return value


def _scales_and_sizes(
    attributes: dict[str, Any], inputs: list[Tensor], is_old: bool
) -> tuple[Array, Array]:
    """For every axis. Of the two inputs, the unused one may be absent or empty."""
    given = [*inputs[1 if is_old else 2 :], None, None][:2]
    arrays = [np.empty(0) if value is None else value.data for value in given]
    factors, wanted = arrays
    require(factors is not None and wanted is not None, "a shape depends on the data")
    old = np.array(inputs[0].shape, np.float32)
    axes, scales, sizes = attributes.get("axes", slice(None)), np.ones_like(old), old.copy()
    factors = np.asarray(attributes.get("scales", factors))
    length = np.size(wanted if wanted is not None and wanted.size else factors)
    require(length in (1, old[axes].size), "it needs a scale or a size for each axis")
    if wanted is not None and wanted.size:
        sizes[axes] = wanted
        scales = sizes / old
    else:
        scales[axes] = factors
        sizes = np.floor(scales * old)
    is_sound = sizes.min() > 0 and sizes.prod(dtype=float) <= MAX_ELEMENTS
    require(is_sound, "its result is empty or too large")
    return scales, sizes.astype(np.int64)


def _places(transform: bytes, old: int, new: int, scale: Any) -> Array:
    """Where each output lies in the input. In float32, so that ties fall as in ONNX Runtime."""
    steps = np.arange(new, dtype=np.float32)
    if transform == b"align_corners":
        return steps * (old - 1) / max(new - 1, 1)
    if transform == b"asymmetric" or (transform == b"pytorch_half_pixel" and new == 1):
        return np.asarray(steps / scale)
    return np.asarray((steps + 0.5) / scale - (transform != b"tf_half_pixel_for_nn") / 2)
