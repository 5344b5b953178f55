"""Dense int8 networks of shapes that MLPerf Tiny lacks, for the benchmarks and the tests."""

import numpy as np

from tests.support import integer_layers as layers
from tests.support.tflite_models import NONE, RELU, RELU6, VALID, TfliteModel


class Network:
    def __init__(self, *shape):
        self.model, self.random = TfliteModel(), np.random.default_rng(shape)
        self.input = self.model.input(shape, np.int8, 0.02, -5)

    def _output(self, activation):
        return {
            "activation": activation,
            "zero_point": 3 if activation == NONE else -128,
            "trained": True,
        }

    def conv(self, x, filters, taps=1, stride=1, activation=RELU, **more):
        taps, stride = (v if isinstance(v, tuple) else (v, v) for v in (taps, stride))
        settings = self._output(activation) | more
        return layers.conv(self.model, self.random, x, filters, taps, stride, **settings)

    def depthwise(self, x, taps=3, stride=1, activation=RELU6, **more):
        return self.conv(
            x, self.model.shape(x)[3], taps, stride, activation, depthwise=True, **more
        )

    def dense(self, x, filters, activation=RELU):
        shape = 1, int(np.prod(self.model.shape(x)))
        if shape != self.model.shape(x):
            x = layers.reshape(self.model, x, shape)
        return layers.dense(self.model, self.random, x, filters, **self._output(activation))

    def max_pool(self, x, size):
        return layers.pool(self.model, x, "MAX_POOL_2D", size, size, VALID)

    def add(self, a, b):
        return layers.add(self.model, a, b, 1.3 * max(map(self.model.scale, (a, b))), -2)

    def inverted_residual(self, x, expansion, filters, taps=3, stride=1):
        wide = self.conv(x, expansion * self.model.shape(x)[3], activation=RELU6)
        y = self.conv(self.depthwise(wide, taps, stride), filters, activation=NONE)
        return self.add(x, y) if self.model.shape(x) == self.model.shape(y) else y

    def classify(self, x, classes):
        size = self.model.shape(x)[1:3]
        mean = layers.pool(self.model, x, "AVERAGE_POOL_2D", size, size, VALID)
        return layers.softmax(self.model, self.dense(mean, classes, NONE))


def inverted_residuals():
    n = Network(1, 48, 48, 3)
    x = n.conv(n.input, 8, 3, 2, RELU6)
    for block in ((4, 12, 3, 2), (6, 12, 3, 1), (6, 20, 5, 2), (4, 20, 3, 1), (3, 36, 3, 2)):
        x = n.inverted_residual(x, *block)
    n.classify(n.conv(x, 96, activation=RELU6), 10)
    return n.model


def odd_channels():
    n = Network(1, 31, 27, 2)
    x = n.conv(n.conv(n.input, 7, 3), 13, 3, 2, NONE)
    x = n.conv(n.depthwise(x), 22, activation=RELU6)
    x = n.conv(n.depthwise(x, stride=2), 35)
    n.classify(n.conv(x, 41, 3, padding=VALID), 7)
    return n.model


def large_kernels():
    n = Network(1, 33, 33, 1)
    x = n.max_pool(n.conv(n.input, 12, 7), (2, 2))
    x = n.max_pool(n.conv(x, 20, 5, padding=VALID), (2, 2))
    n.dense(n.dense(n.depthwise(x, 5), 50), 9, NONE)
    return n.model


def one_dimension():
    n = Network(1, 1, 250, 6)
    x = n.max_pool(n.conv(n.input, 18, (1, 9)), (1, 2))
    x = n.conv(x, 30, (1, 5), dilation=(1, 2))
    x = n.conv(n.depthwise(x, (1, 7), (1, 2)), 48)
    n.classify(n.conv(x, 48, (1, 3), activation=NONE), 6)
    return n.model


def plain_stack():
    n = Network(1, 24, 24, 3)
    x = n.input
    for filters in (16, 32, 64):
        x = n.max_pool(n.conv(n.conv(x, filters, 3), filters, 3), (2, 2))
    n.dense(x, 10, NONE)
    return n.model


def perceptron():
    n = Network(1, 301)
    x = n.input
    for filters in (150, 67, 250, 33):
        x = n.dense(x, filters)
    n.dense(x, 5, NONE)
    return n.model


NETWORKS = {
    build.__name__: build
    for build in (
        inverted_residuals,
        odd_channels,
        large_kernels,
        one_dimension,
        plain_stack,
        perceptron,
    )
}
