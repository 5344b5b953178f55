"""Kernels in plain C99, for any core. Every layer has one."""

from collections.abc import Callable

from tensorkiln.compiler.ir.classical import Coupling, Duels, Forest
from tensorkiln.compiler.ir.detection import ClassSuppression, Detections, Suppression
from tensorkiln.compiler.ir.layers import (
    Elementwise,
    Layer,
    Overwrite,
    PixelSum,
    RescaledAdd,
    TabledAdd,
)
from tensorkiln.compiler.ir.matrix_layers import FloatSoftmax, Product, RowReduction, Softmax
from tensorkiln.compiler.ir.scans import RunningSum, Top
from tensorkiln.compiler.ir.window_layers import Conv, FloatConv, Pool
from tensorkiln.compiler.kernels import signals
from tensorkiln.compiler.kernels.cost import loop_cycles
from tensorkiln.compiler.kernels.family import Family, only
from tensorkiln.compiler.kernels.movers import Mover
from tensorkiln.compiler.kernels.nests import tiled
from tensorkiln.compiler.kernels.portable.add import add, rescaled_add
from tensorkiln.compiler.kernels.portable.conv import plain_tiles
from tensorkiln.compiler.kernels.portable.depthwise import depthwise
from tensorkiln.compiler.kernels.portable.detections import detections
from tensorkiln.compiler.kernels.portable.elementwise import elementwise, elementwise_cycles
from tensorkiln.compiler.kernels.portable.forest import forest
from tensorkiln.compiler.kernels.portable.overwrite import overwrite
from tensorkiln.compiler.kernels.portable.pool import pixel_sum, pool, pool_cycles
from tensorkiln.compiler.kernels.portable.product import products
from tensorkiln.compiler.kernels.portable.reductions import row_reduction
from tensorkiln.compiler.kernels.portable.scans import running_sum, top
from tensorkiln.compiler.kernels.portable.softmax import float_softmax, softmax
from tensorkiln.compiler.kernels.portable.softmax16 import softmax16
from tensorkiln.compiler.kernels.portable.suppression import class_suppression, suppression
from tensorkiln.compiler.kernels.portable.svm import coupling, duels
from tensorkiln.compiler.kernels.program import Kernel
from tensorkiln.hardware import Hardware

_CONVOLUTIONS = [depthwise(Mover(), pixels=2), tiled(plain_tiles(Mover(), taken=3))]


def _by_element(operations: int) -> Callable[[Layer, Hardware], float]:
    return lambda layer, hardware: loop_cycles(hardware, layer.operands[0].count, operations)


def _by_tree(layer: Forest, hardware: Hardware) -> float:
    depths = sum(len(tree.leaves).bit_length() for tree in layer.trees)
    return loop_cycles(hardware, layer.rows * depths, 8)


def _softmax(layer: Softmax) -> Kernel:
    return softmax16(layer) if layer.dtype == "int16" else softmax(layer)


PORTABLE = Family(
    {
        ClassSuppression: [only("portable", class_suppression, _by_element(20))],
        Conv: _CONVOLUTIONS,
        Coupling: [only("portable", coupling, _by_element(200))],
        Detections: [only("portable", detections, _by_element(20))],
        Duels: [only("portable", duels, _by_element(12))],
        FloatConv: _CONVOLUTIONS,
        FloatSoftmax: [only("portable", float_softmax, _by_element(50))],
        Elementwise: [only("portable", elementwise, elementwise_cycles)],
        Forest: [only("portable", forest, _by_tree)],
        Overwrite: [only("portable", overwrite, _by_element(0))],
        PixelSum: [only("portable", pixel_sum, _by_element(0))],
        Pool: [only("portable", pool, pool_cycles)],
        Product: [products],
        RescaledAdd: [only("portable", rescaled_add, _by_element(10))],
        RowReduction: [only("portable", row_reduction, _by_element(0))],
        RunningSum: [only("portable", running_sum, _by_element(2))],
        Softmax: [only("portable", _softmax, _by_element(20))],
        Suppression: [only("portable", suppression, _by_element(20))],
        TabledAdd: [only("portable", add, _by_element(6))],
        Top: [only("portable", top, _by_element(12))],
        **signals.GENERATORS,
    }
)
