"""Puts the bundle's files together."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln import bundle, microtvm
from tensorkiln.codegen.functions import Function, print_function
from tensorkiln.codegen.literals import c_type
from tensorkiln.codegen.symbols import HelperTable, ParameterTable
from tensorkiln.errors import UnsupportedError
from tensorkiln.folders import Files
from tensorkiln.kernels.program import Buffer, Parameter, Repeat, Step
from tensorkiln.memory import ARENA_ALIGNMENT, Plan
from tensorkiln.options import Options
from tensorkiln.templating import render
from tensorkiln.tensors import Array, TensorSpec


@dataclass
class _Definition:
    symbol: str
    function: Function
    steps: list[Step]  # layers that differ only in their arguments share a function


@dataclass(frozen=True)
class _Call:
    index: int
    step: Step
    definition: _Definition
    arguments: list[str]


def emit_bundle(plan: Plan, options: Options, identity: dict[str, str]) -> Files:
    """`identity` goes into the manifest, to tell later what the bundle was made from."""
    name, program = options.name, plan.program
    helpers, parameters = HelperTable(name), ParameterTable(name)
    calls = _calls(plan, name, helpers, parameters)
    states = [_state(plan, parameters, *pair) for pair in program.states if pair[0].size]
    manifest: dict[str, Any] = {
        "format": bundle.FORMAT,
        "name": name,
        "cpu": options.cpu.name,
        **identity,
        "weights": options.weights,
        "sources": [f"{name}.c", f"{name}_params.c"],
        "headers": [f"{name}.h", f"{name}_params.h"],
        "cflags": [],
        "arena_bytes": plan.arena_bytes,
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
        "layers": [
            {
                "name": call.step.label,
                "function": call.definition.symbol,
                "kernel": call.step.kernel.method,
                "multiply_adds": call.step.kernel.multiply_adds * program.turns(index),
                "parameter_bytes": sum(
                    p.data.nbytes for p in call.step.operands if isinstance(p, Parameter)
                ),
                "live_bytes": plan.live_bytes[index],
            }
            for index, call in enumerate(calls)
        ],
    }
    context = {
        **manifest,
        "NAME": name.upper(),
        "alignment": ARENA_ALIGNMENT,
        "arrays": parameters.arrays,
        "calls": calls,
        "body": _nested(calls, program.repeats),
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


def _calls(plan: Plan, name: str, helpers: HelperTable, parameters: ParameterTable) -> list[_Call]:
    definitions: dict[tuple[str, ...], _Definition] = {}
    calls, problems = [], []
    for index, step in enumerate(plan.program.steps):
        try:
            function = print_function(step, helpers.link)
        except UnsupportedError as error:
            problems.append((step.label, str(error)))
            continue
        symbol = f"{name}_layer{index}_{re.sub(r'[^a-z0-9]+', '_', step.kernel.kind)}"
        key = (function.body, *function.parameters)
        definition = definitions.setdefault(key, _Definition(symbol, function, []))
        definition.steps.append(step)
        arguments = [
            f"({pointer})(memory + {plan.offsets[operand]})"
            if isinstance(operand, Buffer)
            else parameters.link(operand, step.label)
            for operand, pointer in zip(step.operands, function.pointer_types, strict=True)
        ]
        calls.append(_Call(index, step, definition, arguments))
    if problems:
        raise UnsupportedError.listing(problems)
    return calls


def _nested(calls: list[_Call], repeats: Sequence[Repeat]) -> list[Any]:
    """The calls, with each loop as a dict of its turns and its own such list."""
    items: list[Any] = list(calls)
    for repeat in repeats:
        start, stop = repeat.steps.start, repeat.steps.stop
        loop = {"turns": repeat.turns, "body": list(filter(None, items[start:stop]))}
        items[start:stop] = [loop] + [None] * (stop - start - 1)
    return list(filter(None, items))


def _state(
    plan: Plan, parameters: ParameterTable, initial: Array, buffer: Buffer
) -> dict[str, Any]:
    first, *others = set(initial.tobytes())
    symbol = parameters.link(Parameter("state", initial), "initial state") if others else None
    return {"offset": plan.offsets[buffer], "bytes": buffer.nbytes, "byte": first, "symbol": symbol}


def _tensor(plan: Plan, spec: TensorSpec, buffer: Buffer) -> dict[str, Any]:
    return spec.to_json() | {"offset": plan.offsets[buffer], "bytes": spec.nbytes}
