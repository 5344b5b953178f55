"""Networks that the tests build themselves, from the file to the answers of each board."""

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

from tests.support.harness import noise
from tests.support.networks import NETWORKS
from tests.support.onnx_models import onnx_model
from tests.support.optional import with_sweep

SEQUENCE = """(float[1,3,20] x) => (float[1,4] y) {
    c = Conv<pads=[2,0]>(x, w) a = Relu(c) steps = Transpose<perm=[2,0,1]>(a)
    all, last = GRU<hidden_size=6>(steps, forward, recurrent)
    f = Flatten(last) n = LayerNormalization(f, gain) d = MatMul(n, dense) y = Softmax(d) }"""
SHAPES = {
    "w": (8, 3, 3),
    "forward": (1, 18, 8),
    "recurrent": (1, 18, 6),
    "gain": (6,),
    "dense": (6, 4),
}


def sequence(folder):
    weights = {name: noise(*shape) / np.float32(2) for name, shape in SHAPES.items()}
    return onnx_model(folder / "sequence.onnx", SEQUENCE, **weights)


def dynamic(folder):
    quantize_dynamic(
        sequence(folder), folder / "dynamic.onnx", op_types_to_quantize=["Conv", "MatMul"]
    )
    return folder / "dynamic.onnx"


def int8_cnn(folder):
    return NETWORKS["odd_channels"]().save(folder / "cnn.tflite")


@pytest.mark.parametrize("build", with_sweep([int8_cnn, sequence], [dynamic]))
def test_on_every_board(kiln, tmp_path, build):
    verdict = kiln.deploy(build(tmp_path)).assert_agrees(samples=6)
    assert verdict.outputs[0].distinct_answers > 1
