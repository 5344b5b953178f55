"""Products of two activations, with a block of sums in C variables."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.ir.matrix_layers import Product
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder
from tensorkiln.compiler.kernels.portable.elementwise import inlined
from tensorkiln.compiler.kernels.program import Candidate, Kernel, schedule_key
from tensorkiln.compiler.kernels.selection.estimates import estimated
from tensorkiln.machine import Machine


def products(layer: Product, machine: Machine) -> Iterator[Candidate]:
    in_fpu = layer.dtype == "float32" and machine.hardware.fpu
    for height, width in ((4, 4), (4, 2), (2, 2), (1, 4), (1, 1)) if in_fpu else ((2, 2), (1, 1)):
        if height <= layer.rows and width <= layer.columns:
            key = schedule_key("portable", rows=height, columns=width)
            yield estimated(key, partial(_kernel, layer, height, width), machine)


def _kernel(layer: Product, height: int, width: int) -> Kernel:
    k, depth, (a_zero, b_zero) = KernelBuilder(), layer.depth, layer.zero_points
    a, b, output = k.tensors(layer)
    finish, dtype = inlined(k, layer.finish, layer.is_updatable), layer.sum_dtype

    def first(name: str, block: Expr, size: int, count: int) -> Expr:
        """The last block overlaps the one before it, so that all are full."""
        return k.let(name, tirx.min(block * size, count - size) if count % size else block * size)

    def centred(value: Expr, zero: int) -> Expr:
        value = value.astype(dtype)
        return k.let("x", value if zero == 0 else value - zero)

    with k.loop("item", layer.batch) as item, k.loop("i", -(-layer.rows // height)) as i:
        row = item * layer.rows + first("row", i, height, layer.rows)
        with k.loop("j", -(-layer.columns // width)) as j:
            column = first("column", j, width, layer.columns)
            sums = {at: k.variable("sum", 0, dtype) for at in np.ndindex(height, width)}
            for d in k.unrolled("d", depth, by=max(16 // (height * width), 2)):
                xs = [centred(a[(row + y) * depth + d], a_zero) for y in range(height)]
                start = (item * layer.columns + column) * depth + d
                ws = [centred(b[start + x * depth], b_zero) for x in range(width)]
                for (y, x), total in sums.items():
                    k.store(total, 0, total[0] + xs[y] * ws[x])
            for (y, x), total in sums.items():
                k.put(output + ((row + y) * layer.columns + column + x), finish(total[0]))
    method = f"portable, {height} row(s) by {width} column(s)"
    return k.finish("product", method, layer.multiply_adds)
