"""Stage 3: every call in the graph gets a TIR kernel, and the graph becomes a list of steps."""

from tensorkiln.frontend.graph import Graph
from tensorkiln.kernels.catalog import Catalog
from tensorkiln.kernels.compact import WeightStorage
from tensorkiln.kernels.dsp import DSP
from tensorkiln.kernels.helium import HELIUM
from tensorkiln.kernels.lowering import Lowering
from tensorkiln.kernels.portable import PORTABLE
from tensorkiln.kernels.program import Program
from tensorkiln.kernels.scalar import RV32, THUMB1, THUMB2
from tensorkiln.options import Options

FAMILIES = {
    "portable": PORTABLE,
    "thumb1": THUMB1,
    "thumb2": THUMB2,
    "rv32": RV32,
    "dsp": DSP,
    "helium": HELIUM,
}


def catalog_for(options: Options) -> Catalog:
    return Catalog(FAMILIES[options.cpu.family], options.hardware, options.schedules)


def lower(graph: Graph, catalog: Catalog, options: Options) -> Program:
    return Lowering(catalog, WeightStorage(graph, options.weights)).program(graph)
