"""Tree ensembles, in the two forms that ONNX has for them."""

import graphlib
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.compiler.importers.onnx.classical import scores
from tensorkiln.compiler.importers.onnx.classical.scores import listed, number
from tensorkiln.compiler.importers.onnx.converters import Call
from tensorkiln.compiler.ir.classical import Forest, Split, Tree
from tensorkiln.compiler.ir.graph import Tensor, require
from tensorkiln.compiler.tvm_adapter.bridge import emit_one
from tensorkiln.errors import UnsupportedError

_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")  # as TreeEnsemble numbers them
_AGGREGATES = (b"AVERAGE", b"SUM", b"MIN", b"MAX")


class _Branch(NamedTuple):
    mode: str
    feature: int
    values: list[float]  # several only for MEMBER
    nan_is_true: bool
    yes: Hashable
    no: Hashable

    @property
    def splits(self) -> int:
        """A value is equal to another if it is neither below it nor above."""
        return 2 * len(self.values) if self.mode in _MODES[4:] else 1


@dataclass
class _Nodes:
    roots: list[Hashable] = field(default_factory=list)
    branches: dict[Hashable, _Branch] = field(default_factory=dict)
    leaves: dict[Hashable, dict[int, float]] = field(default_factory=dict)  # weights by target


def regressor(call: Call) -> Tensor:
    sums = _sums(
        call, _listed_nodes(call.attributes, "target"), call.attributes.get("n_targets", 1)
    )
    return scores.transformed(call, scores.as_type(call, sums, "float32"))


def ensemble(call: Call) -> Tensor:
    nodes = _indexed_nodes(call.attributes)
    return scores.transformed(call, _sums(call, nodes, call.attributes.get("n_targets", 1)))


def classifier(call: Call) -> list[Tensor]:
    nodes, classes = _listed_nodes(call.attributes, "class"), len(scores.class_labels(call))
    weights = [pair for leaf in nodes.leaves.values() for pair in leaf.items()]
    scored = {target for target, _ in weights}
    is_share = all(weight >= 0 for _, weight in weights)
    # Of two classes, exporters score only the second, and most of them call it 0.
    is_lone = classes == 2 and len(scored) == 1
    sums = _sums(call, nodes, 1 if is_lone and scored == {0} else classes)
    rounded = scores.as_type(call, sums, "float32")
    if not is_lone:
        return [scores.best_class(call, sums), scores.transformed(call, rounded)]
    second = call.builder.along(sums, 1, range(sums.shape[1])[-1:])
    label = scores.second_class_above(call, second, 0.5 if is_share else 0)
    if scored == {0}:
        return [label, scores.for_both_classes(call, rounded, is_share)]
    return [label, scores.transformed(call, rounded)]


def _sums(call: Call, nodes: _Nodes, targets: int) -> Tensor:
    rows = scores.rows_of(call, "float64" if call.inputs[0].dtype == "float64" else "float32")
    require(nodes.roots, "it has no trees")
    trees = [_tree(nodes, root, rows.dtype, targets) for root in nodes.roots]
    features = {split.feature for tree in trees for split in tree.splits}
    outside = features - set(range(rows.shape[1]))
    require(not outside, f"it reads feature {max(outside, default=0)}, but gets {rows.shape[1]}")
    sums = call.builder.layer(
        Forest(rows.dtype, rows.shape[0], rows.shape[1], targets, trees), [rows]
    )
    aggregate = call.attributes.get("aggregate_function", b"SUM")
    aggregate = _AGGREGATES[aggregate] if isinstance(aggregate, int) else aggregate
    require(aggregate in _AGGREGATES[:2], "only the sum and the average of trees are supported")
    if aggregate == b"AVERAGE":
        sums = emit_one(call.builder, lambda x: x / number(len(trees), x), sums)
    base = listed(call.attributes, "base_values", "base_values_as_tensor", default=[])
    if not base.any():
        return sums
    require(base.size == targets, f"it has {base.size} base_values for {targets} score(s)")
    return emit_one(call.builder, lambda x: x + number(base, x), sums)


def _rows(attributes: Mapping[str, Any], *names: str) -> Iterator[tuple[Any, ...]]:
    columns = [listed(attributes, name, f"{name}_as_tensor").tolist() for name in names]
    require(len(set(map(len, columns))) == 1, f"its {', '.join(names)} differ in length")
    return zip(*columns, strict=True)


def _nan_is_true(attributes: Mapping[str, Any]) -> Iterator[bool]:
    flags = attributes.get("nodes_missing_value_tracks_true", [])
    return itertools.chain(map(bool, flags), itertools.repeat(False))


def _listed_nodes(attributes: Mapping[str, Any], kind: str) -> _Nodes:
    """The older form: one list of branches and leaves, in which each tree begins with its root."""
    nodes, roots = _Nodes(), dict[int, Hashable]()
    names = "treeids nodeids modes featureids values truenodeids falsenodeids".split()
    rows = _rows(attributes, *(f"nodes_{name}" for name in names))
    for row, nan_is_true in zip(rows, _nan_is_true(attributes), strict=False):
        tree, node, mode, feature, value, yes, no = row
        roots.setdefault(tree, (tree, node))
        if mode == b"LEAF":
            nodes.leaves[tree, node] = defaultdict(float)
        else:
            mode = mode.decode(errors="replace").removeprefix("BRANCH_")
            nodes.branches[tree, node] = _Branch(
                mode, feature, [value], nan_is_true, (tree, yes), (tree, no)
            )
    names = [f"{kind}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    for tree, node, target, weight in _rows(attributes, *names):
        if (tree, node) in nodes.leaves:  # old exporters give branches weights too
            nodes.leaves[tree, node][target] += weight
    nodes.roots = list(roots.values())
    return nodes


def _indexed_nodes(attributes: Mapping[str, Any]) -> _Nodes:
    """The newer form, with branches and leaves apart. A leaf's name is its complement."""
    nodes = _Nodes(roots=listed(attributes, "tree_roots").tolist())
    members = iter(listed(attributes, "membership_values", default=[]).tolist())
    names = "modes featureids splits truenodeids trueleafs falsenodeids falseleafs".split()
    rows = _rows(attributes, *(f"nodes_{name}" for name in names))
    for index, (row, nan_is_true) in enumerate(zip(rows, _nan_is_true(attributes), strict=False)):
        mode, feature, value, yes, yes_is_leaf, no, no_is_leaf = row
        values = [value]
        if _MODES[mode] == "MEMBER":  # a NaN ends each set
            values = list(itertools.takewhile(lambda x: not math.isnan(x), members)) or [math.nan]
        children = ~yes if yes_is_leaf else yes, ~no if no_is_leaf else no
        nodes.branches[index] = _Branch(_MODES[mode], feature, values, nan_is_true, *children)
    for index, (target, weight) in enumerate(_rows(attributes, "leaf_targetids", "leaf_weights")):
        nodes.leaves[~index] = {target: weight}
    return nodes


def _tree(nodes: _Nodes, root: Hashable, dtype: str, targets: int) -> Tree:
    links: dict[Hashable, int] = {}
    branches: dict[Hashable, _Branch] = {}
    leaves, count, pending = list[dict[int, float]](), 0, [root]
    while pending:
        if (name := pending.pop()) in links:
            continue
        if branch := nodes.branches.get(name):
            links[name], branches[name], count = count, branch, count + branch.splits
            pending += branch.no, branch.yes
        else:
            require(name in nodes.leaves, "one of its branches leads to no node")
            links[name] = ~len(leaves)
            leaves.append(nodes.leaves[name])
    try:
        graphlib.TopologicalSorter({name: (b.yes, b.no) for name, b in branches.items()}).prepare()
    except graphlib.CycleError:
        raise UnsupportedError("one of its trees leads back into itself") from None
    splits = [
        s
        for name, b in branches.items()
        for s in _splits(b, links[name], links[b.yes], links[b.no])
    ]
    used = {target for leaf in leaves for target in leaf} or {0}
    require(0 <= min(used) <= max(used) < targets, "a leaf has a weight for a score that it lacks")
    span = range(min(used), max(used) + 1)
    weights = np.array([[leaf.get(target, 0) for target in span] for leaf in leaves], dtype)
    return Tree(splits or [Split(0, 0, True, True, ~0, ~0)], weights, span.start)


def _splits(branch: _Branch, own: int, yes: int, no: int) -> Iterator[Split]:
    """`own` is the index of the first of them."""
    mode, feature, values, nan_is_true = branch[:4]
    require(mode in _MODES, f"there is no mode {mode}")
    if mode in _MODES[:4]:
        if math.isnan(values[0]):  # no number compares with it
            mode, values = "LT", [-math.inf]
        if mode in ("LEQ", "LT"):
            yield Split(feature, values[0], mode == "LEQ", nan_is_true, yes, no)
        else:
            yield Split(feature, values[0], mode == "GT", not nan_is_true, no, yes)
        return
    if mode == "NEQ":
        yes, no, nan_is_true = no, yes, False
    for index, value in enumerate(values, 1):
        otherwise = no if index == len(values) else own + 2 * index
        threshold, can_match = (-math.inf, False) if math.isnan(value) else (value, True)
        yield Split(feature, threshold, False, not nan_is_true, otherwise, own + 2 * index - 1)
        yield Split(feature, threshold, can_match, True, yes, otherwise)
