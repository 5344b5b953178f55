"""What follows the kernel values of a support vector machine."""

import contextlib
from collections.abc import Iterator

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.classical import Coupling, OneVsOne
from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place
from tensorkiln.compiler.kernels.program import Kernel

# Where ONNX Runtime stops. That is short of the solution, so its answers depend on these.
_MOST_ROUNDS, _TOLERANCE = 100, 0.005


def one_vs_one(layer: OneVsOne) -> Kernel:
    k, classes, length = KernelBuilder(), len(layer.vectors), sum(layer.vectors)
    values, scores, winners = k.tensors(layer, "input", "scores", "winners")
    coefficients = k.constant("coefficients", layer.coefficients)
    offsets = k.constant("offsets", layer.offsets)
    starts = k.constant("starts", np.cumsum([0, *layer.vectors], dtype=np.int32))
    wins = k.scratch("wins", "int32", classes)
    with k.loop("row", layer.rows) as row:
        k.clear(Place(wins), classes)
        with _pairs(k, classes) as (pair, a, b):
            # The two classes' terms nearly cancel, so this is Kahan's compensated sum.
            total = k.variable("sum", offsets[pair], "float32")
            lost = k.variable("lost", 0, "float32")
            for own, other in ((a, b - 1), (b, a)):
                with k.loop("i", starts[own + 1], starts[own]) as i:
                    product = coefficients[other * length + i] * values[row * length + i]
                    term, before = k.let("term", product - lost[0]), k.let("before", total[0])
                    k.store(total, 0, before + term)
                    k.store(lost, 0, (total[0] - before) - term)
            k.put(scores + row * layer.offsets.size + pair, total[0])
            winner = k.let("winner", tirx.Select(total[0] > 0, a, b))
            k.store(wins, winner, wins[winner] + 1)
        best = k.variable("best", 0)
        with k.loop("i", classes) as i, k.when(wins[i] > wins[best[0]]):
            k.store(best, 0, i)
        k.put(winners + row, best[0])
    return k.finish("one_vs_one", "each class against each other", layer.multiply_adds)


def coupling(layer: Coupling) -> Kernel:
    """Wu, Lin and Weng's second method: minimizes p'Qp by coordinate descent."""
    k, n, (given,) = KernelBuilder(), layer.classes, layer.operands
    chances, result = k.tensors(layer)
    q, slopes = k.scratch("q", "float32", n * n), k.scratch("slopes", "float32", n)
    with k.loop("row", layer.rows) as row:
        p = result + row * n
        _fill_matrix(k, q, chances + row * given.shape[1], n)
        with k.loop("i", n) as i:
            k.put(p + i, 1 / n)
        rounds = k.variable("rounds", _MOST_ROUNDS)
        with k.as_long_as(rounds[0] > 0):
            level, error = (k.variable(name, 0, "float32") for name in ("level", "error"))
            with k.loop("i", n) as i:
                k.store(slopes, i, 0)
                with k.loop("j", n) as j:
                    k.store(slopes, i, slopes[i] + q[i * n + j] * p[j])
                k.store(level, 0, level[0] + p[i] * slopes[i])
            with k.loop("i", n) as i:
                k.store(error, 0, tirx.Max(error[0], tirx.abs(slopes[i] - level[0])))
            with k.when(error[0] < _TOLERANCE / n):
                k.store(rounds, 0, 0)
            with k.when(rounds[0] > 0), k.loop("i", n) as i:
                own = k.let("own", q[i * n + i])
                step = k.let("step", (level[0] - slopes[i]) / own)
                total = k.let("total", step + 1)
                k.put(p + i, p[i] + step)
                k.store(level, 0, (level[0] + step * (step * own + 2 * slopes[i])) / total / total)
                with k.loop("j", n) as j:
                    k.store(slopes, j, (slopes[j] + step * q[i * n + j]) / total)
                    k.put(p + j, p[j] / total)
            k.store(rounds, 0, rounds[0] - 1)
    return k.finish("coupling", "by iteration")


def _fill_matrix(k: KernelBuilder, q: Expr, chances: Place, n: int) -> None:
    with k.loop("i", n) as i:
        k.store(q, i * n + i, 0)
    with _pairs(k, n) as (pair, a, b):
        win, loss = k.let("win", chances[pair]), k.let("loss", 1 - chances[pair])
        for own, other, against in ((a, b, loss), (b, a, win)):
            k.store(q, own * n + own, q[own * n + own] + against * against)
            k.store(q, own * n + other, (win - 1) * win)


@contextlib.contextmanager
def _pairs(k: KernelBuilder, classes: int) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Each pair's number, and its two classes."""
    pair = k.variable("pair", 0)
    with k.loop("a", classes - 1) as a, k.loop("b", classes, a + 1) as b:
        yield pair[0], a, b
        k.store(pair, 0, pair[0] + 1)
