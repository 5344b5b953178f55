"""Float operators in the forms that TVM's importer misreads or refuses."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tensorkiln as tk
from tensorkiln.errors import UnsupportedError
from tests.support.harness import assert_close, noise, run_bundle
from tests.support.tflite_models import RELU6, SAME, TfliteModel

X, IMAGE = (2, 3, 4), (2, 5, 6, 2)
SLIDING = {"padding": SAME, "strideH": 2, "strideW": 1, "dilationWFactor": 2}


def ints(*values):
    return np.array(values, np.int32)


def single(tmp_path, kind, inputs, shape, options=None, dtype="float32", **fields):
    """A shape stands for a float input, an array for a constant, and None for nothing."""
    m = TfliteModel()
    operands = [
        -1 if x is None else m.input(x, "float32") if isinstance(x, tuple) else m.constant(x)
        for x in inputs
    ]
    m.operator(kind, operands, m.tensor(shape, dtype), options, **fields)
    return m.save(tmp_path / "m.tflite")


CASES = [
    ("BATCH_MATMUL", [X, noise(4, 5)], (2, 3, 5), "BatchMatMulOptions", {}),
    (
        "BATCH_MATMUL",
        [(2, 1, 4, 3), (3, 5, 4)],
        (2, 3, 3, 5),
        "BatchMatMulOptions",
        {"adjX": True, "adjY": True},
    ),
    (
        "CONV_2D",
        [IMAGE, noise(4, 2, 3, 1), noise(4)],
        (2, 3, 6, 4),
        "Conv2DOptions",
        SLIDING | {"fusedActivationFunction": RELU6},
    ),
    (
        "DEPTHWISE_CONV_2D",
        [IMAGE, noise(1, 2, 3, 4), noise(4)],
        (2, 3, 6, 4),
        "DepthwiseConv2DOptions",
        SLIDING | {"depthMultiplier": 0},
    ),
    ("CUMSUM", [X, np.int32(-2)], X, "CumsumOptions", {"reverse": True}),
    ("CUMSUM", [X, np.int32(2)], X, "CumsumOptions", {"exclusive": True}),
    ("EMBEDDING_LOOKUP", [ints(1, 0, 1), (2, 3)], (3, 3), None, {}),
    ("GATHER", [X, ints([0, 2], [1, 1])], (2, 2, 4), "GatherOptions", {"axis": 1, "batchDims": 1}),
    ("GATHER", [X, ints(3, 1)], (2, 3), "GatherOptions", {"axis": -1, "batchDims": 1}),
    ("GATHER_ND", [X, ints([1, 2], [0, 1])], (2, 4), None, {}),
    ("GELU", [X], X, "GeluOptions", {"approximate": True}),
    ("GELU", [X], X, None, {}),
    ("REVERSE_V2", [X, ints(1, 2)], X, None, {}),
    ("SCATTER_ND", [ints([1], [1], [0]), (3, 2), ints(4, 2)], (4, 2), None, {}),
    ("SELECT", [np.array([True, False, True]), (3, 3), (3, 3)], (3, 3), None, {}),
]


@pytest.mark.parametrize(("kind", "inputs", "shape", "options", "fields"), CASES)
def test_it_agrees_with_litert(tmp_path, kind, inputs, shape, options, fields):
    assert_close(single(tmp_path, kind, inputs, shape, options, **fields))


def test_a_convolution_needs_no_bias(tmp_path):
    weights = noise(4, 1, 1, 2)
    path = single(
        tmp_path, "CONV_2D", [IMAGE, weights, None], (2, 3, 6, 4), "Conv2DOptions", **SLIDING
    )
    x = noise(*IMAGE)
    np.testing.assert_allclose(tk.load(path)(x), x[:, ::2] @ weights[:, 0, 0].T, atol=1e-5)


def test_a_boundary_belongs_to_the_bucket_above(tmp_path):
    path = single(
        tmp_path, "BUCKETIZE", [(4,)], (4,), "BucketizeOptions", "int32", boundaries=[0, 1]
    )
    assert tk.load(path)(np.float32([-1, 0, 0.5, 1])).tolist() == [0, 1, 1, 2]


def test_a_short_vector_is_normalized_too(tmp_path):
    f = tk.load(single(tmp_path, "L2_NORMALIZATION", [(2, 2)], (2, 2), "L2NormOptions"))
    np.testing.assert_allclose(f(np.float32([[3e-6, 4e-6], [0, 0]])), [[0.6, 0.8], [0, 0]], 1e-6)


def test_constants_may_have_a_zero_point_and_go_into_any_operator(tmp_path):
    m = TfliteModel()
    codes = m.constant(np.int8([-128, 2, 127]), 0.5, zero_point=3)
    real = m.operator("DEQUANTIZE", [codes], m.tensor((3,), "float32"))
    whole = m.operator("ROUND", [m.constant(noise(3) * 5)], m.tensor((3,), "float32"))
    m.operator("ADD_N", [m.input((3,), "float32"), real, whole], m.tensor((3,), "float32"))
    assert_close(m.save(tmp_path / "m.tflite"))


def test_the_top_codes_come_in_order_and_the_earlier_of_equals_first(tmp_path):
    m = TfliteModel()
    results = [m.tensor((1, 3), "int8", 0.1), m.tensor((1, 3), "int32")]
    m.operator("TOPK_V2", [m.input((1, 5), "int8", 0.1), m.constant(np.int32(3))], results)
    bundle = tk.compile(m.save(tmp_path / "m.tflite"), name="m")
    values, places = run_bundle(bundle, [np.int8([[[-128, 7, 127, 7, 0]]])])
    assert (values.ravel().tolist(), places.ravel().tolist()) == ([127, 7, 7], [2, 1, 3])


def test_codes_with_their_scales_elsewhere_are_not_taken_for_numbers(tmp_path):
    m = TfliteModel()
    codes = m.constant(np.int8([1, 2]))
    m.graph.tensors[codes].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(),
    )
    m.operator("DEQUANTIZE", [codes], m.tensor((2,), "float32"))
    with pytest.raises(UnsupportedError, match="blockwise"):
        tk.compile(m.save(tmp_path / "m.tflite"))
