import numpy as np
import pytest

from tests.support import integer_layers as layers
from tests.support.networks import Network
from tests.support.tflite_models import NONE


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Every kind of layer, with inner tensors among the outputs."""
    n = Network(1, 9, 7, 3)
    stem = n.conv(n.input, 20, 3)
    merged = n.add(stem, n.depthwise(stem, activation=NONE))
    x = n.conv(n.max_pool(merged, (2, 2)), 6, 3)
    x = layers.pool(n.model, x, "AVERAGE_POOL_2D", (3, 3), (2, 2))
    scores = layers.softmax(n.model, n.dense(x, 7, NONE))
    # A float branch, which takes the FPU's kernels.
    real = n.model.operator("DEQUANTIZE", [x], n.model.tensor(n.model.shape(x), np.float32))
    weights = n.model.constant(n.random.integers(-1, 2, (9, 6)).astype(np.float32))
    product = n.model.tensor((4, 9), np.float32)
    n.model.operator("FULLY_CONNECTED", [real, weights, -1], product, "FullyConnectedOptions")
    return n.model.save(tmp_path_factory.mktemp("network") / "m.tflite", merged, scores, product)
