"""Packs a forest into the smallest tables that decide exactly as its thresholds do.

A *column* is a feature together with the side to which its NaN goes. A float's *key* is an unsigned
integer of the same order, so no split needs float arithmetic. A split holds a column, a limit for
its key, and two links: the index of a split in the same tree, or the complement (~) of a leaf's.

Where thresholds repeat, a key's *rank* among its column's thresholds replaces it, and a split then
often fits one word.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorkiln.compiler.ir.classical import Forest
from tensorkiln.compiler.ir.graph import require
from tensorkiln.tensors import Array

_RANKING_MUST_SAVE = 0.15  # of the splits' bytes, since it takes a search for each column


@dataclass(frozen=True)
class Leaves:
    numbers: list[Array]  # for each tree, the number of each of its leaves
    values: Array  # [leaf, target], or for votes the sum by the count of votes
    are_votes: bool = False  # a leaf's number is the target that it votes for, or one past them all
    starts: Array | None = None  # where each tree's leaves begin, unless all trees share them
    first_targets: Array | None = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.starts is None else self.starts.nbytes)


@dataclass(frozen=True)
class Layout:
    """A split has the column and the limit in its lowest bits, and the links in its highest.

    Without ranks, the limit is a whole key, which takes the first word.
    """

    words: int
    column_bits: int
    rank_bits: int  # or 0
    link_bits: int


@dataclass(frozen=True)
class Tables:
    layout: Layout
    columns: Array  # twice the feature, plus 1 if NaN is high
    thresholds: Array  # for ranking: the keys of one column after another, each in order
    threshold_starts: Array
    splits: Array
    roots: Array  # in words
    leaves: Leaves


def packed(forest: Forest) -> Tables:
    splits = [split for tree in forest.trees for split in tree.splits]
    feature, threshold, equal_is_low, nan_is_low, *links = map(np.array, zip(*splits, strict=True))
    columns, column = np.unique(2 * feature + ~nan_is_low, return_inverse=True)
    limit = _keys(threshold.astype(forest.dtype)) - ~equal_is_low
    pairs, place = np.unique(
        np.stack([column.astype(limit.dtype), limit]), axis=1, return_inverse=True
    )
    starts = np.searchsorted(pairs[0], np.arange(len(columns) + 1, dtype=limit.dtype))
    sizes = [len(tree.splits) for tree in forest.trees]

    def cost(choice: tuple[Leaves, Layout]) -> float:
        leaves, layout = choice
        own = 4 * layout.words * len(splits) + (pairs[1].nbytes if layout.rank_bits else 0)
        return leaves.nbytes + own / (1 - _RANKING_MUST_SAVE * bool(layout.rank_bits))

    choices = [
        (leaves, layout)
        for leaves in _leaf_tables(forest)
        for layout in _layouts(
            len(columns),
            int(np.diff(starts).max()),
            max(*sizes, *(int(each.max()) for each in leaves.numbers)),
            forest.dtype,
        )
    ]
    require(choices, "one of its trees has more than 32,767 splits or leaves")
    leaves, layout = min(choices, key=cost)
    limit = place.ravel() - starts[column] if layout.rank_bits else limit
    words = _words(layout, column, limit, *(_links(each, sizes, leaves) for each in links))
    roots = np.cumsum([0, *sizes[:-1]]) * layout.words
    return Tables(layout, _small(columns), pairs[1], _small(starts), words, _small(roots), leaves)


def _keys(values: Array) -> Array:
    """0.0 and -0.0 have the same key."""
    magnitudes = np.abs(values).view(f"u{values.itemsize}")
    zero = magnitudes.dtype.type(1 << (8 * values.itemsize - 1))
    return np.asarray(np.where(values < 0, zero - magnitudes, zero + magnitudes))


def _layouts(columns: int, ranks: int, links: int, dtype: str) -> Iterator[Layout]:
    """Those that can hold so many columns, ranks and links."""
    column_bits, rank_bits = (columns - 1).bit_length(), ranks.bit_length()
    link_bits = links.bit_length() + 1
    if column_bits + rank_bits + 2 * link_bits <= 32:
        yield Layout(1, column_bits, rank_bits, link_bits)
    if column_bits + 2 * link_bits <= 32 and dtype == "float32":
        yield Layout(2, column_bits, 0, link_bits)
    if max(column_bits + rank_bits, 2 * link_bits) <= 32:
        yield Layout(2, column_bits, rank_bits, link_bits)


def _links(children: Array, sizes: list[int], leaves: Leaves) -> Array:
    by_tree = zip(np.split(children, np.cumsum(sizes[:-1])), leaves.numbers, strict=True)
    return np.concatenate(
        [np.where(own < 0, ~numbers[np.maximum(~own, 0)], own) for own, numbers in by_tree]
    )


def _words(layout: Layout, column: Array, limit: Array, low: Array, high: Array) -> Array:
    words, bits = np.zeros((len(column), layout.words), np.int64), layout.link_bits
    words[:, -1] = (high % 2**bits << bits | low % 2**bits) << 32 - 2 * bits
    if layout.rank_bits:
        words[:, 0] |= limit << layout.column_bits | column
    else:
        words[:, 0], words[:, 1] = limit, words[:, 1] | column
    return words.astype(np.uint32)


def _leaf_tables(forest: Forest) -> Iterator[Leaves]:
    if votes := _votes(forest):
        yield votes
        return
    width = max(tree.leaves.shape[1] for tree in forest.trees)
    firsts = np.array([min(tree.first_target, forest.targets - width) for tree in forest.trees])
    rows = [
        np.pad(tree.leaves, [(0, 0), (before, width - before - tree.leaves.shape[1])])
        for tree, before in zip(
            forest.trees, [t.first_target for t in forest.trees] - firsts, strict=True
        )
    ]
    first_targets = _small(firsts) if firsts.any() else None
    values, numbers = np.unique(np.concatenate(rows), axis=0, return_inverse=True)
    ends = list(itertools.accumulate(map(len, rows[:-1])))
    yield Leaves(np.split(numbers.ravel(), ends), values, first_targets=first_targets)
    own = [np.unique(each, axis=0, return_inverse=True) for each in rows]
    yield Leaves(
        [numbers.ravel() for _, numbers in own],
        np.concatenate([values for values, _ in own]),
        starts=_small(np.cumsum([0, *(len(values) for values, _ in own[:-1])])),
        first_targets=first_targets,
    )


def _votes(forest: Forest) -> Leaves | None:
    """Where every leaf adds the same weight to one target, as in a forest that is fully grown.

    Votes are counted in integers, and a table gives the very sum that adding floats would.
    """
    weights = np.concatenate([tree.leaves[tree.leaves != 0] for tree in forest.trees])
    are_pure = all(np.count_nonzero(tree.leaves, axis=1).max() <= 1 for tree in forest.trees)
    if not are_pure or len(np.unique(weights)) != 1:
        return None
    numbers = [
        np.where(leaves.any(axis=1), first + (leaves != 0).argmax(axis=1), forest.targets)
        for _, leaves, first in forest.trees
    ]
    terms = np.array([0, *[weights[0]] * len(forest.trees)], forest.dtype)
    return Leaves(numbers, np.cumsum(terms), are_votes=True)


def _small(numbers: Array) -> Array:
    return numbers.astype(np.min_scalar_type(int(numbers.max())))
