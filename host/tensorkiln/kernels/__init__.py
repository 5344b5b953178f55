"""Stage 3: every call in the graph gets a TIR kernel, and the graph becomes a list of steps."""

import pkgutil

from tensorkiln.frontend.graph import Graph
from tensorkiln.kernels.catalog import Catalog
from tensorkiln.kernels.compact import WeightStorage
from tensorkiln.kernels.lowering import Lowering
from tensorkiln.kernels.program import Program
from tensorkiln.options import Options


def catalog_for(options: Options) -> Catalog:
    family = pkgutil.resolve_name(f"{__name__}.{options.cpu.family}")
    return Catalog(family, options.hardware, options.schedules)


def lower(graph: Graph, catalog: Catalog, options: Options) -> Program:
    return Lowering(catalog, WeightStorage(graph, options.weights)).program(graph)
