"""Channels that cannot matter go, and no output bit changes."""

import numpy as np
import pytest
from hypothesis import given

import tensorkiln as tk
from tests.support.choices import pick, seeds
from tests.support.harness import assert_bit_exact
from tests.support.networks import Network
from tests.support.tflite_models import NONE, RELU, SAME, VALID


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("channels") / "model.tflite"


def zero(network, where):
    """Clears some weights of the last operator."""
    model = network.model
    tensor = model.graph.tensors[model.graph.operators[-1].inputs[1]]
    buffer = model.model.buffers[tensor.buffer]
    weights = buffer.data.reshape(tensor.shape).copy()
    weights[where] = 0
    buffer.data = weights.ravel()


def multiply_adds(path, **keywords):
    return sum(layer["multiply_adds"] for layer in tk.compile(path, **keywords).manifest["layers"])


def test_constant_filters_fold_into_the_next_bias(path):
    n = Network(1, 5, 5, 3)
    x = n.conv(n.input, 16, activation=NONE)
    zero(n, np.s_[4:])
    n.conv(n.max_pool(x, (2, 2)), 6)
    assert_bit_exact(n.model.save(path))
    assert multiply_adds(path) == 25 * 3 * 4 + 4 * 4 * 6
    assert multiply_adds(path, keep_dead_channels=True) == 25 * 3 * 16 + 4 * 16 * 6


def test_a_constant_stays_where_it_meets_padding(path):
    n = Network(1, 5, 5, 3)
    x = n.conv(n.input, 7, activation=NONE)
    zero(n, np.s_[1:])
    n.conv(x, 6, 3, activation=NONE)
    assert_bit_exact(n.model.save(path))
    assert multiply_adds(path) == multiply_adds(path, keep_dead_channels=True)


def test_what_only_unweighed_channels_need_goes_too(path):
    n = Network(1, 4, 4, 2)
    x = n.conv(n.input, 5)
    x = n.conv(x, 3)
    zero(n, np.s_[0, ..., 1:])
    n.conv(n.depthwise(x), 2)
    zero(n, np.s_[..., 1:])
    assert_bit_exact(n.model.save(path))
    assert multiply_adds(path) == 16 * (2 + 1 + 9 + 2)


@given(random=seeds)
def test_sparse_networks(path, random):
    n = Network(1, *random.integers(7, 12, 2).tolist(), 3)
    tensors = [n.input]
    for _ in range(6):
        x, padding = (
            pick(random, tensors[-1], tensors[-1], *tensors[-2:]),
            pick(random, SAME, VALID),
        )
        taps = pick(random, 1, min(3, *n.model.shape(x)[1:3]))
        settings = {"activation": pick(random, NONE, RELU), "padding": padding}
        kind = pick(random, "conv", "conv", "depthwise", "pool")
        if kind == "pool":
            tensors.append(n.max_pool(x, (1, min(2, n.model.shape(x)[2]))))
            continue
        if kind == "conv":
            tensors.append(n.conv(x, pick(random, 3, 8, 12), taps, **settings))
            zero(n, random.random(n.model.shape(tensors[-1])[3]) < 0.5)
        else:
            tensors.append(n.depthwise(x, taps, **settings))
        zero(n, np.s_[..., random.random(n.model.shape(x)[3]) < 0.25])
    outputs = n.dense(tensors[-1], 9, NONE), *pick(random, [], [], [pick(random, *tensors[1:])])
    assert_bit_exact(n.model.save(path, *outputs), cpus=["generic"])
