"""Seeded int8 graphs with branches, skips, several outputs, odd strides and padding."""

import numpy as np

from tests.support import integer_layers as layers
from tests.support.choices import pick
from tests.support.networks import Network
from tests.support.tflite_models import NONE, RELU, SAME, VALID


def random_graph(random, path):
    height = pick(random, 1, *random.integers(5, 20, 4).tolist())
    n = Network(
        1, height, int(random.integers(4, 40 if height == 1 else 14)), pick(random, 1, 3, 4, 8)
    )
    tensors = [n.input]
    for _ in range(random.integers(2, 10)):
        source = pick(random, *[tensors[-1]] * 4, pick(random, *tensors))
        grow = pick(random, *_OPERATORS)
        tensors.append(grow(n, random, source, tensors))
    if random.random() < 0.4:
        tensors.append(pick(random, _global_pool, _mean)(n, tensors[-1]))
    read = {index for operator in n.model.graph.operators for index in operator.inputs}
    outputs = [t for t in tensors[1:] if t not in read or random.random() < 0.1]
    return n.model.save(path, *outputs)


def _window(n, random, source):
    size = n.model.shape(source)[1:3]
    taps = tuple(
        min(t, s)
        for t, s in zip(pick(random, (1, 1), (3, 3), (3, 3), (2, 3), (5, 1)), size, strict=True)
    )
    stride = pick(random, (1, 1), (1, 1), (1, 1), (2, 2), (3, 1), (1, 2))
    return taps, stride, pick(random, SAME, SAME, VALID)


def _conv(n, random, source, _, depthwise=False):
    taps, stride, padding = _window(n, random, source)
    channels = n.model.shape(source)[3]
    filters = (
        channels * pick(random, 1, 1, 1 + (channels < 9))
        if depthwise
        else pick(random, 2, 5, 8, 24, channels)
    )
    dilation = pick(random, (1, 1), (1, 1), (2, 2)) if padding == SAME else (1, 1)
    settings = {"padding": padding, "dilation": dilation, "depthwise": depthwise}
    return n.conv(source, filters, taps, stride, pick(random, NONE, RELU), **settings)


def _depthwise(n, random, source, tensors):
    return _conv(n, random, source, tensors, depthwise=True)


def _pool(n, random, source, _):
    kind = pick(random, "MAX_POOL_2D", "AVERAGE_POOL_2D")
    return layers.pool(n.model, source, kind, *_window(n, random, source))


def _residual(n, random, source, tensors):
    twins = [t for t in tensors if n.model.shape(t) == n.model.shape(source) and t != source]
    if twins:
        return n.add(*random.permutation([source, pick(random, *twins)]).tolist())
    channels = n.model.shape(source)[3]
    return n.add(source, n.conv(n.conv(source, pick(random, 8, 20), 3), channels, activation=NONE))


def _like(n, source, shape):
    return n.model.tensor(shape, np.int8, n.model.scale(source), n.model.zero_point(source))


def _concat(n, random, source, _):
    axis, shape = pick(random, 3, 3, 1, 2), list(n.model.shape(source))
    pieces = [source] * pick(random, 0, 1)
    while len(pieces) < pick(random, 2, 3):
        filters = pick(random, 3, 8) if axis == 3 else shape[3]
        pieces.append(n.conv(source, filters, pick(random, 1, 3), activation=NONE))
        n.model.graph.tensors[pieces[-1]].quantization = n.model.graph.tensors[source].quantization
    shape[axis] = sum(n.model.shape(piece)[axis] for piece in pieces)
    result = _like(n, source, shape)
    pieces = random.permutation(pieces).tolist()
    return n.model.operator("CONCATENATION", pieces, result, "ConcatenationOptions", axis=axis)


def _pad(n, random, source, _):
    widths = random.integers(0, 3, (4, 2)) * [[0], [1], [1], [pick(random, 0, 0, 1)]]
    result = _like(n, source, (n.model.shape(source) + widths.sum(axis=1)).tolist())
    return n.model.operator("PAD", [source, n.model.constant(widths.astype(np.int32))], result)


def _table(n, _, source, __):
    result = n.model.tensor(n.model.shape(source), np.int8, 1 / 128)
    return n.model.operator("TANH", [source], result)


def _global_pool(n, source):
    size = n.model.shape(source)[1:3]
    return layers.pool(n.model, source, "AVERAGE_POOL_2D", size, size, VALID)


def _mean(n, source):
    result = n.model.tensor((1, n.model.shape(source)[3]), np.int8, n.model.scale(source) / 2)
    operands = [source, n.model.constant(np.int32([1, 2]))]
    return n.model.operator("MEAN", operands, result, "ReducerOptions")


_OPERATORS = [_conv] * 3 + [_depthwise, _residual] * 2 + [_pool, _concat, _pad, _table]
