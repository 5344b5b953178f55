"""Walks the trees that `forest_tables` packs."""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np
from tvm import tirx

from tensorkiln.compiler.ir.classical import Forest, Tree
from tensorkiln.compiler.ir.graph import Expr
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder, Place, wide
from tensorkiln.compiler.kernels.portable.forest_tables import Layout, Leaves, Tables, packed
from tensorkiln.compiler.kernels.program import Helper, Kernel, operations

# Yields once, inside the loop over the trees: the tree, and the leaf that the row reaches.
_Reached = Iterator[tuple[Expr, Expr]]
_FLOATS = {
    "float32": ("float", 32, "0x7f800000u"),
    "float64": ("double", 64, "0x7ff0000000000000u"),
}
_WALK = """\
/* The number of the leaf that the keys lead to. Unrolled, as a split is only a few cycles. */
$inline int32_t $self(const uint32_t *tree, const uint32_t *keys) {
    int32_t link = $follow_split(tree, 0, keys);
    while (link >= 0) {
        if ((link = $follow_split(tree, link, keys)) < 0) break;
        if ((link = $follow_split(tree, link, keys)) < 0) break;
        link = $follow_split(tree, link, keys);
    }
    return ~link;
}"""


def forest(layer: Forest) -> Kernel:
    k, tables = KernelBuilder(), packed(layer)
    source, result = k.tensors(layer)
    splits, roots = k.constant("splits", tables.splits), k.constant("roots", tables.roots)
    keys = Place(k.scratch("keys", "uint32", tables.columns.size))
    depth = fmean(math.log2(len(tree.leaves) + 1) for tree in layer.trees)
    walk = _walk(tables.layout, depth, max(map(_deepest, layer.trees)))

    def each_leaf() -> _Reached:
        with k.loop("tree", len(layer.trees)) as tree:
            root = Place(splits, wide(roots[tree]))
            yield tree, k.let("leaf", k.value_of(walk, root.pointer(), keys.pointer()))

    with k.loop("row", layer.rows) as row:
        _find_keys(k, tables, layer.dtype, source + row * layer.features, keys)
        tally = _count_votes if tables.leaves.are_votes else _add_leaves
        tally(k, tables.leaves, each_leaf(), result + row * layer.targets, layer.targets)
    method = "ranks" if tables.layout.rank_bits else "thresholds"
    return k.finish("forest", f"{len(layer.trees)} trees, as tables of {method}")


def _find_keys(k: KernelBuilder, tables: Tables, dtype: str, features: Place, keys: Place) -> None:
    layout, columns = tables.layout, k.constant("columns", tables.columns)
    with k.loop("i", tables.columns.size) as i:
        column = k.let("column", wide(columns[i]))
        key_type = tables.thresholds.dtype.name
        key = k.value_of(_key(dtype), features[column >> 1], column & 1, dtype=key_type)
        if layout.rank_bits:
            thresholds = k.constant("thresholds", tables.thresholds)
            starts = k.constant("threshold_starts", tables.threshold_starts)
            first, count = Place(thresholds, wide(starts[i])), wide(starts[i + 1]) - wide(starts[i])
            search = _rank(key_type, int(np.diff(tables.threshold_starts).max()))
            rank = k.value_of(search, first.pointer(), count, key, dtype="uint32")
            key = rank << tirx.const(32 - layout.rank_bits, "uint32")
        k.put(keys + i, key)


def _add_leaves(
    k: KernelBuilder, leaves: Leaves, reached: _Reached, sums: Place, targets: int
) -> None:
    k.clear(sums, targets)
    for tree, leaf in reached:
        if leaves.starts is not None:
            leaf += wide(k.constant("leaf_starts", leaves.starts)[tree])
        if leaves.first_targets is not None:
            sums += k.let("target", wide(k.constant("targets", leaves.first_targets)[tree]))
        width = leaves.values.shape[1]
        values = Place(k.constant("leaves", leaves.values), leaf * width)
        with k.loop("i", width) as i:
            k.put(sums + i, sums[i] + values[i])


def _count_votes(
    k: KernelBuilder, leaves: Leaves, reached: _Reached, result: Place, targets: int
) -> None:
    sums, votes = k.constant("sums", leaves.values), k.scratch("votes", "int32", targets + 1)
    k.clear(Place(votes), targets + 1)
    for _, leaf in reached:
        k.store(votes, leaf, votes[leaf] + 1)
    with k.loop("i", targets) as i:
        k.put(result + i, sums[votes[i]])


def _key(dtype: str) -> Helper:
    real, bits, infinity = _FLOATS[dtype]
    return Helper(
        "ordered_key",
        f"""\
/* An integer in the order of the floats. NaN is below them all, or above. */
$inline uint{bits}_t $self({real} value, int32_t nan_is_high) {{
    uint{bits}_t bits;
    memcpy(&bits, &value, sizeof bits);
    const uint{bits}_t zero = (uint{bits}_t)1 << {bits - 1}, magnitude = bits & (zero - 1);
    if (magnitude > {infinity}) return nan_is_high ? UINT{bits}_MAX : 0;
    return bits & zero ? zero - magnitude : zero + magnitude;
}}""",
        cost=operations(arithmetic=4, select=2),
    )


def _rank(dtype: str, most_keys: int) -> Helper:
    return Helper(
        "rank",
        f"""\
/* How many of the sorted keys, of which there is at least one, are below this one. */
$inline uint32_t $self(const {dtype}_t *sorted, uint32_t count, {dtype}_t key) {{
    const {dtype}_t *at = sorted;
    for (uint32_t half = count / 2; half; count -= half, half = count / 2) {{
        if (at[half] < key) at += half;
    }}
    return (uint32_t)(at - sorted) + (*at < key);
}}""",
        cost=operations(turn=6, load=6, select=6, arithmetic=12),
        looks_up=True,
        most_turns=most_keys.bit_length(),
    )


def _deepest(tree: Tree) -> int:
    """The most splits on a way from its root to a leaf."""
    depth, level = 0, {0} if tree.splits else set()
    while level:
        depth += 1
        links = (link for at in level for link in (tree.splits[at].low, tree.splits[at].high))
        level = {link for link in links if link >= 0}
    return depth


def _walk(layout: Layout, depth: float, deepest: int) -> Helper:
    """A rank is compared in the top bits of a word, where the column below it changes nothing."""
    last, spare = layout.words - 1, 32 - layout.rank_bits - layout.column_bits
    column, limit = (
        ("split[0]", f"split[0] << {spare}") if layout.rank_bits else ("links", "split[0]")
    )
    step = Helper(
        "follow_split",
        f"""\
$inline int32_t $self(const uint32_t *tree, int32_t link, const uint32_t *keys) {{
    const uint32_t *split = tree + {layout.words} * link;
    uint32_t links = split[{last}];
    if (keys[{column} & {2**layout.column_bits - 1}] <= {limit}) links <<= {layout.link_bits};
    return (int32_t)links >> {32 - layout.link_bits};
}}""",
    )
    cost = operations(load=3 * depth, select=depth, arithmetic=4 * depth, branch=depth)
    return Helper(
        "walk", _WALK, (step,), cost, looks_up=True, most_turns=max(-(-(deepest - 1) // 3), 1)
    )
