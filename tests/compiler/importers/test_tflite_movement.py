"""Operators that move or resample values, against the reference runtimes."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.model_file import ModelFile
from tensorkiln.verify import runtimes
from tests.support.harness import codes
from tests.support.operator_cases import I8, IMAGE, ints
from tests.support.tflite_models import SAME, VALID, TfliteModel, reference


@pytest.mark.parametrize(
    ("kind", "operands", "shape", "options", "fields"),
    [
        ("PAD", [IMAGE, ints([0, 0], [1, 2], [0, 3], [0, 0])], (1, 7, 8, 3), None, {}),
        ("CONCATENATION", [(2, 3), (2, 1), (2, 4)], (2, 8), "ConcatenationOptions", {"axis": -1}),
        ("PACK", [(2, 3), (2, 3)], (2, 2, 3), "PackOptions", {"valuesCount": 2, "axis": 1}),
        ("UNPACK", [(3, 2, 4)], [(3, 4), (3, 4)], "UnpackOptions", {"num": 2, "axis": 1}),
        ("SPLIT", [ints([-1]), (2, 6)], [(2, 2)] * 3, "SplitOptions", {"numSplits": 3}),
        (
            "SPLIT_V",
            [(2, 6), ints(1, 5), ints([1])],
            [(2, 1), (2, 5)],
            "SplitVOptions",
            {"numSplits": 2},
        ),
        ("SLICE", [IMAGE, ints(0, 1, 2, 0), ints(1, 2, -1, 3)], (1, 2, 3, 3), None, {}),
        (
            "STRIDED_SLICE",
            [(5, 6), ints(-2, 5), ints(0, 0), ints(1, -2)],
            (2, 3),
            "StridedSliceOptions",
            {"endMask": 1},
        ),
        (
            "STRIDED_SLICE",
            [(5, 6), ints(-1, 0), ints(0, 9), ints(1, 2)],
            (3,),
            "StridedSliceOptions",
            {"shrinkAxisMask": 1},
        ),
        ("TRANSPOSE", [IMAGE, ints(3, 1, 0, 2)], (3, 4, 1, 5), None, {}),
        (
            "RESIZE_NEAREST_NEIGHBOR",
            [IMAGE, ints(7, 3)],
            (1, 7, 3, 3),
            "ResizeNearestNeighborOptions",
            {"halfPixelCenters": True},
        ),
        (
            "RESIZE_NEAREST_NEIGHBOR",
            [IMAGE, ints(7, 9)],
            (1, 7, 9, 3),
            "ResizeNearestNeighborOptions",
            {"alignCorners": True},
        ),
    ],
)
def test_movement(both, kind, operands, shape, options, fields):
    both.check(kind, operands, shape, options, alike=True, **fields)


@pytest.mark.parametrize(
    ("kind", "operands", "shape", "options", "fields"),
    [
        ("GATHER", [(4, 5), ints(3, 0, 3)], (4, 3), "GatherOptions", {"axis": 1}),
        ("MIRROR_PAD", [(4, 5), ints([1, 2], [2, 0])], (7, 7), "MirrorPadOptions", {"mode": 0}),
        ("MIRROR_PAD", [(4, 5), ints([1, 2], [2, 0])], (7, 7), "MirrorPadOptions", {"mode": 1}),
        ("DEPTH_TO_SPACE", [(1, 2, 3, 8)], (1, 4, 6, 2), "DepthToSpaceOptions", {"blockSize": 2}),
        ("SPACE_TO_DEPTH", [(1, 4, 6, 2)], (1, 2, 3, 8), "SpaceToDepthOptions", {"blockSize": 2}),
        ("SPACE_TO_BATCH_ND", [IMAGE, ints(2, 5), ints([0, 0], [0, 0])], (10, 2, 1, 3), None, {}),
        ("BATCH_TO_SPACE_ND", [(6, 3, 2, 3), ints(2, 3), ints([1, 1], [1, 0])], IMAGE, None, {}),
        ("RESIZE_BILINEAR", [IMAGE, ints(9, 7)], (1, 9, 7, 3), "ResizeBilinearOptions", {}),
        (
            "RESIZE_BILINEAR",
            [IMAGE, ints(9, 3)],
            (1, 9, 3, 3),
            "ResizeBilinearOptions",
            {"halfPixelCenters": True},
        ),
        (
            "RESIZE_BILINEAR",
            [IMAGE, ints(3, 11)],
            (1, 3, 11, 3),
            "ResizeBilinearOptions",
            {"alignCorners": True},
        ),
    ],
)
def test_movement_in_int8(int8, kind, operands, shape, options, fields):
    int8.check(kind, operands, shape, options, alike=True, **fields)


def test_space_to_batch_pads_with_the_zero_point_as_litert_does(int8):
    model, quantization = int8.model, (0.1, 37)
    operands = [
        int8.input(IMAGE, quantization),
        *map(model.constant, [ints(2, 3), ints([1, 1], [1, 0])]),
    ]
    model.operator("SPACE_TO_BATCH_ND", operands, model.tensor((6, 3, 2, 3), I8, *quantization))
    path, x = model.save(int8.path), int8.random.integers(-128, 0, IMAGE, I8)
    (expected,) = runtimes.litert(ModelFile.read(path))([x])
    assert 37 in expected
    np.testing.assert_array_equal(tk.load(path)(x), expected)


def test_a_causal_conv1d_with_kernel_2_and_dilation_2(int8):
    """As the converter spells it: space to batch, convolve, batch to space."""
    int8.common = int8.common[0], 0  # the reference pads with the code 0
    model, alike, block = int8.model, (I8, *int8.common), int8.model.constant(ints([2]))
    source, widths = int8.input((1, 9, 4), int8.common), model.constant(ints([[2, 1]]))
    folded = model.operator(
        "SPACE_TO_BATCH_ND", [source, block, widths], model.tensor((2, 6, 4), *alike)
    )
    image = model.operator("RESHAPE", [folded], model.tensor((2, 1, 6, 4), *alike))
    weights = int8.weights(5, 1, 2, 4)
    operands = [image, weights, int8.bias(source, weights, np.int32)]
    result = model.tensor((2, 1, 5, 5), *alike)
    model.operator(
        "CONV_2D", operands, result, "Conv2DOptions", padding=VALID, strideH=1, strideW=1
    )
    flat = model.operator("RESHAPE", [result], model.tensor((2, 5, 5), *alike))
    int8.check("BATCH_TO_SPACE_ND", [flat, block, ints([[0, 1]])], (1, 9, 5), alike=True)


def test_float_transpose_conv_and_dynamic_update(tmp_path):
    model, noise = TfliteModel(), np.random.default_rng(0).normal(size=(4, 3, 2, 3)).astype("f4")
    operands = [
        model.constant(ints(1, 8, 10, 4)),
        model.constant(noise),
        model.input(IMAGE, "float32"),
    ]
    image = model.tensor((1, 8, 10, 4), "float32")
    model.operator(
        "TRANSPOSE_CONV",
        operands,
        image,
        "TransposeConvOptions",
        padding=SAME,
        strideH=2,
        strideW=2,
    )
    operands = [image, model.input((1, 2, 3, 4), "float32"), model.constant(ints(0, 7, 2, 0))]
    model.operator("DYNAMIC_UPDATE_SLICE", operands, model.tensor((1, 8, 10, 4), "float32"))
    f = tk.load(model.save(tmp_path / "m.tflite"))
    inputs = codes(f.inputs)
    np.testing.assert_allclose(f(*inputs), reference(tmp_path / "m.tflite", inputs)[0], atol=1e-4)
