"""Operators that sum or reduce, against the reference runtimes."""

import numpy as np
import pytest

from tests.support.operator_cases import I8, I16, IMAGE, Case, ints
from tests.support.tflite_models import RELU, SAME, VALID, slid


@pytest.mark.parametrize("depth", [2, 7, 300])
@pytest.mark.parametrize("scale", [0.003, 0.05, 0.4])
def test_log_softmax(int8, depth, scale):
    shape = (30000 // depth, depth)
    int8.check("LOG_SOFTMAX", [int8.input(shape, (scale, 3))], shape, out=(I8, 1 / 16, 127))


@pytest.mark.parametrize(("depth", "spread"), [(2, 2), (3, 9), (7, 128), (300, 128)])
def test_l2_normalization(int8, depth, spread):
    shape = (30000 // depth, depth)
    x, source = int8.random.integers(-spread, spread, (2, *shape), I8), int8.input(shape, (0.1, 1))
    int8.check(
        "L2_NORMALIZATION", [source], shape, "L2NormOptions", out=(I8, 1 / 128, 0), inputs=[x]
    )


@pytest.mark.parametrize(
    ("axes", "shape"), [([1, 2], (1, 3)), ([-1], (1, 4, 5)), ([1, 1], (1, 5, 3))]
)
@pytest.mark.parametrize("kind", ["MEAN", "SUM"])
def test_sums(both, kind, axes, shape):
    both.check(kind, [IMAGE, ints(axes)], shape, "ReducerOptions")


@pytest.mark.parametrize("kind", ["REDUCE_MAX", "REDUCE_MIN"])
def test_reductions(int8, kind):
    int8.check(kind, [IMAGE, ints([1])], (1, 1, 5, 3), "ReducerOptions", alike=True, keepDims=True)


@pytest.mark.parametrize("kind", ["Max", "Min"])
def test_arg(int8, kind):
    int8.check(
        f"ARG_{kind.upper()}",
        [(6, 9), ints([1])],
        (6,),
        f"Arg{kind}Options",
        out=(np.int32,),
        outputType=2,
    )


@pytest.mark.parametrize("bias", [np.int64, np.int32])
@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "per-tensor"])
def test_int16_products(tmp_path, kind, bias):
    case = Case(tmp_path / "m.tflite", I16, 1)
    source, fields = case.input(IMAGE), {"padding": SAME, "strideH": 1, "strideW": 2}
    if kind == "CONV_2D":
        weights, rest = case.weights(4, 3, 2, 3), ((1, 4, 3, 4), "Conv2DOptions")
    elif kind == "DEPTHWISE_CONV_2D":
        weights, rest = case.weights(1, 3, 3, 6, axis=3), ((1, 4, 3, 6), "DepthwiseConv2DOptions")
        fields["depthMultiplier"], bias = 2, np.int64
    else:
        weights, rest = (
            case.weights(9, 20, per_channel=kind != "per-tensor"),
            ((3, 9), "FullyConnectedOptions"),
        )
        kind, fields = "FULLY_CONNECTED", {}
    case.check(kind, [source, weights, case.bias(source, weights, bias)], *rest, **fields)


@pytest.mark.parametrize("kind", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_pools(both, kind):
    window = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 1, "padding": SAME}
    both.check(kind, [IMAGE], (1, 2, 5, 3), "Pool2DOptions", alike=True, **window)


@pytest.mark.parametrize("depth", [1, 10, 200])
@pytest.mark.parametrize("scale", [2e-5, 3e-4])
def test_softmax_int16(tmp_path, depth, scale):
    case = Case(tmp_path / "m.tflite", I16, depth)
    source = case.input((60, depth + 1), (scale, 0))
    case.check("SOFTMAX", [source], (60, depth + 1), "SoftmaxOptions", out=(I16, 2**-15), beta=1.0)


@pytest.mark.parametrize("padding", [SAME, VALID])
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (2, 2), (2, 3), (4, 1)])
def test_transpose_conv(both, taps, stride, padding):
    sizes = [
        next(n for n in range(30, 0, -1) if slid(n, taps, stride, 1, padding) == old)
        for old in IMAGE[1:3]
    ]
    shape, source, weights = (1, *sizes, 4), both.input(IMAGE), both.weights(4, taps, taps, 3)
    bias = both.bias(source, weights, np.int32 if both.dtype == I8 else np.int64)
    fields = {
        "padding": padding,
        "strideH": stride,
        "strideW": stride,
        "fusedActivationFunction": RELU,
    }
    both.check(
        "TRANSPOSE_CONV",
        [ints(shape), weights, source, bias],
        shape,
        "TransposeConvOptions",
        **fields,
    )


@pytest.mark.parametrize(
    ("a", "b", "flipped"), [((2, 3, 4), (2, 4, 5), False), ((2, 4, 3), (1, 5, 4), True)]
)
def test_batch_matmul(both, a, b, flipped):
    out = (both.dtype, *both.quantization(-2, -1))
    both.check(
        "BATCH_MATMUL", [a, b], (2, 3, 5), "BatchMatMulOptions", out=out, adjX=flipped, adjY=flipped
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "SVDF"])
def test_multipliers_are_derived_in_double_precision(tmp_path, kind, seed):
    """In float32 they would move a few results in a million."""
    case, rows, units = Case(tmp_path / "m.tflite", I8, seed), 600, 600
    model, source = case.model, case.input((rows, 8))
    weights = case.weights(units, 8, per_channel=False)
    scale = model.scale(source) * model.scale(weights)
    if kind == "SVDF":
        scale *= 1.7
        over_time = model.constant(np.full((units, 1), 301, I16), 0.9)
        operands, scale = [over_time, model.variable((rows, units), I16, scale)], scale * 0.9
    else:
        operands = []
    bias = model.constant(case.random.integers(-(2**23), 2**23, units, np.int32), scale)
    operands.insert(1, bias)
    options = {"options": "SVDFOptions", "rank": 1} if kind == "SVDF" else {}
    case.check(
        kind, [source, weights, *operands], (rows, units), out=(I8, scale * 91e3, 0), **options
    )
