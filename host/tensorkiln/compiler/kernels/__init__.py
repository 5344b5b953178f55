"""Stage 3: every call in the graph gets a TIR kernel, and the graph becomes a list of steps."""

import pkgutil

from tensorkiln.compiler.importers.graph import Graph
from tensorkiln.compiler.kernels.catalog import Catalog
from tensorkiln.compiler.kernels.compact import WeightStorage
from tensorkiln.compiler.kernels.lowering import Lowering
from tensorkiln.compiler.kernels.program import Program
from tensorkiln.options import Options


def catalog_for(options: Options) -> Catalog:
    family = pkgutil.resolve_name(f"{__name__}.{options.cpu.family}")
    return Catalog(family, options.hardware, options.schedules)


def lower(graph: Graph, catalog: Catalog, options: Options) -> Program:
    return Lowering(catalog, WeightStorage(graph, options.weights)).program(graph)
