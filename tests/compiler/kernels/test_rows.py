"""Products of two activations, softmax and broadcasts, large enough for their fast loops."""

import numpy as np
import pytest
from hypothesis import given

import tensorkiln as tk
from tests.support.choices import pick, seeds
from tests.support.harness import assert_bit_exact, run_bundle
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import TfliteModel, reference


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


def quantization(random, low=-6, high=-3):
    return "int8", 2 ** random.uniform(low, high), pick(random, 0, -128, int(random.integers(99)))


def product_shapes(random):
    rows, depth, columns = (pick(random, 1, 3, 7, 16, 37) for _ in range(3))
    return [2, rows, depth], [pick(random, 2, 2, 1), depth, columns], [2, rows, columns]


@given(random=seeds)
def test_integer_product(folder, random):
    m, (a, b, result) = TfliteModel(), product_shapes(random)
    known = pick(random, None, None, None, 0, 1)
    sides = [
        m.constant(random.integers(-127, 128, (1, *shape[1:]), np.int8), 0.02)
        if side == known
        else m.input(shape, *quantization(random))
        for side, shape in enumerate((a, b))
    ]
    result[0] = max(m.shape(side)[0] for side in sides)
    m.operator(
        "BATCH_MATMUL", sides, m.tensor(result, *quantization(random, -1, 2)), "BatchMatMulOptions"
    )
    assert_bit_exact(
        m.save(folder / "m.tflite"), cpus=[pick(random, "generic", *["cortex-m4"] * 3)]
    )


@given(random=seeds)
def test_float_attention(folder, random):
    a, b, _ = product_shapes(random)
    graph = f"(float{a} a, float{b} b) => (float[A,B,C] y) {{ t = MatMul(a, b) y = Softmax(t) }}"
    path = onnx_model(folder / "m.onnx", graph)
    inputs = [random.normal(size=(2, *shape)).astype(np.float32) for shape in (a, b)]
    bundle = tk.compile(path, pick(random, "generic", "cortex-m4", "cortex-m55"), name="m")
    np.testing.assert_allclose(run_bundle(bundle, inputs), reference(path, inputs), 1e-4, 1e-6)


@given(random=seeds)
def test_integer_normalization(folder, random):
    """The operators that Keras writes for a layer norm, and then a softmax."""
    m, shape = TfliteModel(), (1, pick(random, 9, 30), pick(random, 30, 33))

    def apply(kind, *inputs, shape=shape, **fields):
        options = f"{kind.title()}Options" if not fields else "ReducerOptions"
        return m.operator(kind, inputs, m.tensor(shape, *quantization(random)), options, **fields)

    x = m.input(shape, *quantization(random))
    mean = apply("MEAN", x, m.constant(np.int32([2])), shape=(*shape[:2], 1), keepDims=True)
    centred = apply("SUB", *pick(random, (x, mean), (mean, x)))
    gain, offset = (m.constant(random.integers(-128, 128, shape[2], np.int8), 0.01) for _ in "ab")
    y = apply("ADD", *pick(random, list, reversed)([offset, apply("MUL", centred, gain)]))
    shares = m.operator(
        "SOFTMAX", [y], m.tensor(shape, "int8", 1 / 256, -128), "SoftmaxOptions", beta=1
    )
    cpus = [pick(random, "generic", "cortex-m0plus", "cortex-m4")]
    assert_bit_exact(m.save(folder / "m.tflite", y, shares), cpus=cpus)


def test_an_inverse_root_is_a_table(folder):
    m = TfliteModel()
    m.operator(
        "RSQRT", [m.input((1, 255), "int8", 0.01, -128)], m.tensor((1, 255), "int8", 0.04, -128)
    )
    path = m.save(folder / "m.tflite")
    assert_bit_exact(path, [np.arange(-127, 128, dtype=np.int8).reshape(1, 1, -1)], ["generic"])
    assert tk.compile(path, name="m").parameter_bytes == 256
