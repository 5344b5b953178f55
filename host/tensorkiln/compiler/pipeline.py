"""The compiler's stages, in order. Importing this imports TVM."""

from tensorkiln.compiler.codegen import emit_bundle
from tensorkiln.compiler.importers import import_model
from tensorkiln.compiler.kernels import catalog_for, select_kernels
from tensorkiln.compiler.memory import Plan, plan_memory
from tensorkiln.compiler.passes import optimize
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options
from tensorkiln.support.folders import Files


def plan_model(model: ModelFile, options: Options) -> Plan:
    layers, catalog = optimize(import_model(model, options), options), catalog_for(options)
    return plan_memory(select_kernels(layers, catalog), catalog, options)


def compile_model(model: ModelFile, options: Options) -> Files:
    identity = {"id": options.bundle_id(model), "model_id": model.id, "model_format": model.format}
    return emit_bundle(plan_model(model, options), options, identity)
