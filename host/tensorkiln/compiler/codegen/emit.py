"""Puts the bundle's files together."""

import json
import math
from typing import Any, cast

from tensorkiln import bundle, microtvm
from tensorkiln.compiler.codegen.calls import Schedule
from tensorkiln.compiler.codegen.literals import c_type
from tensorkiln.compiler.codegen.symbols import HelperTable, ParameterTable
from tensorkiln.compiler.kernels.program import Buffer, Parameter
from tensorkiln.compiler.memory import ARENA_ALIGNMENT, Plan
from tensorkiln.manifest import FORMAT, Manifest, TensorEntry
from tensorkiln.options import Options
from tensorkiln.support.folders import Files
from tensorkiln.support.templating import render
from tensorkiln.tensors import Array, TensorSpec


def emit_bundle(plan: Plan, options: Options, identity: dict[str, str]) -> Files:
    """`identity` goes into the manifest, to tell later what the bundle was made from."""
    name, program = options.name, plan.program
    helpers, parameters = HelperTable(name), ParameterTable(name)
    schedule = Schedule(plan, name, helpers, parameters)
    calls = list(schedule.calls.values())
    states = [_state(plan, parameters, *pair) for pair in program.states if pair[0].size]
    manifest: Manifest = {
        "format": FORMAT,
        "name": name,
        "cpu": options.cpu.name,
        "id": identity["id"],
        "model_id": identity["model_id"],
        "model_format": identity.get("model_format", ""),
        "weights": options.weights,
        "optimize": options.optimize,
        "hardware": vars(options.hardware),
        "sources": [f"{name}.c", f"{name}_params.c"],
        "headers": [f"{name}.h", f"{name}_params.h"],
        "cflags": [],
        "arena_bytes": plan.arena_bytes,
        "arena_lower_bound": plan.lower_bound,
        "state_bytes": plan.state_bytes,
        "uses_float": any(call.definition.function.uses_float for call in calls),
        "inputs": [_tensor(plan, *pair) for pair in program.inputs],
        "outputs": [_tensor(plan, *pair) for pair in program.outputs],
        "parameters": [
            {
                "id": array.id,
                "symbol": array.symbol,
                "dtype": array.data.dtype.name,
                "shape": list(array.data.shape),
                "bytes": array.data.nbytes,
            }
            for array in parameters.arrays
        ],
        "layers": schedule.layers(),
        "buffers": schedule.buffers(),
    }
    context = {
        **manifest,
        "NAME": name.upper(),
        "alignment": ARENA_ALIGNMENT,
        "arrays": parameters.arrays,
        "calls": calls,
        "body": schedule.body(program.units),
        "states": states,
        "definitions": {call.definition.symbol: call.definition for call in calls}.values(),
        "helpers": helpers.definitions,
        "requirement": program.requirement,
        "run_errors": bundle.RUN_ERRORS,
        "c_type": c_type,
        "count": math.prod,
    }
    files = {
        f"{name}{suffix}": render(f"bundle/model{suffix}", **context)
        for suffix in (".c", ".h", "_params.c", "_params.h")
    }
    if options.microtvm:
        files |= microtvm.interface_files(manifest)
        manifest["sources"].append(f"tvmgen_{name}.c")
        manifest["headers"].append(f"tvmgen_{name}.h")
    return files | {bundle.MANIFEST: json.dumps(manifest, indent=1).encode() + b"\n"}


def _state(
    plan: Plan, parameters: ParameterTable, initial: Array, buffer: Buffer
) -> dict[str, Any]:
    first, *others = set(initial.tobytes())
    symbol = parameters.link(Parameter("state", initial), "initial state") if others else None
    return {"offset": plan.offsets[buffer], "bytes": buffer.nbytes, "byte": first, "symbol": symbol}


def _tensor(plan: Plan, spec: TensorSpec, buffer: Buffer) -> TensorEntry:
    place = {"offset": plan.offsets[buffer], "bytes": spec.nbytes}
    return cast(TensorEntry, spec.to_json() | place)
