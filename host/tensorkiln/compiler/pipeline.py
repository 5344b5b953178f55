"""The compiler's stages, in order. Importing this imports TVM."""

import contextlib
import os
from collections.abc import Iterator

from tensorkiln.compiler.codegen import emit_bundle
from tensorkiln.compiler.importers import import_model
from tensorkiln.compiler.kernels import catalog_for, lower
from tensorkiln.compiler.memory import Plan, plan_memory
from tensorkiln.compiler.passes import optimize
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options
from tensorkiln.support.folders import Files


def plan_model(model: ModelFile, options: Options) -> Plan:
    with _without_tvm_log():
        graph, catalog = optimize(import_model(model, options), options), catalog_for(options)
        return plan_memory(lower(graph, catalog, options), catalog, options)


def compile_model(model: ModelFile, options: Options) -> Files:
    identity = {"id": options.bundle_id(model), "model_id": model.id, "model_format": model.format}
    return emit_bundle(plan_model(model, options), options, identity)


@contextlib.contextmanager
def _without_tvm_log() -> Iterator[None]:
    """TVM's C++ has no switch for its warnings, which are about its own runtime."""
    saved, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(nowhere)
