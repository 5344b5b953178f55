"""Stage 2: rewrites of the graph that leave every integer result as it was."""

from tensorkiln.compiler.importers.graph import Graph, Loop
from tensorkiln.compiler.passes.constant_filters import simplify_constant_filters
from tensorkiln.compiler.passes.dead_channels import remove_dead_channels
from tensorkiln.compiler.passes.float_layers import lift_float_layers
from tensorkiln.compiler.passes.fusion import (
    fold_constants,
    fuse,
    make_concats,
    make_views,
    repair_arg_extremes,
)
from tensorkiln.compiler.passes.padding import fold_padding
from tensorkiln.compiler.passes.tabled_adds import tabulate_adds
from tensorkiln.options import Options

PASSES = (
    repair_arg_extremes,
    fold_constants,
    lift_float_layers,
    make_views,
    make_concats,
    fold_padding,
    simplify_constant_filters,
    remove_dead_channels,
    tabulate_adds,
    fuse,
)


def optimize(graph: Graph, options: Options) -> Graph:
    """Afterwards `main` calls only layers and TIR functions."""
    for rewrite in PASSES:
        if not (rewrite is remove_dead_channels and options.keep_dead_channels):
            rewrite(graph)
    for layer in graph.layers.values():
        if isinstance(layer, Loop):
            optimize(layer.body, options)
    return graph
