"""The compiler's stages, in order. Importing this imports TVM."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorkiln.bundle import MANIFEST
from tensorkiln.compiler.codegen import emit_bundle
from tensorkiln.compiler.codegen.bookkeeping import with_bookkeeping
from tensorkiln.compiler.codegen.calls import Slicing
from tensorkiln.compiler.codegen.timing import MOST_CYCLES, Run, Timing
from tensorkiln.compiler.importers import import_model
from tensorkiln.compiler.ir.graph import Model
from tensorkiln.compiler.ir.layers import Layer
from tensorkiln.compiler.ir.trained import updatable
from tensorkiln.compiler.ir.window_layers import Windowed
from tensorkiln.compiler.kernels import catalog_for, select_kernels
from tensorkiln.compiler.kernels.catalog import Catalog
from tensorkiln.compiler.kernels.effort import Effort
from tensorkiln.compiler.kernels.estimates import Estimate
from tensorkiln.compiler.kernels.program import Candidate, buffers_read, each_step
from tensorkiln.compiler.kernels.short_calls import ShortCalls
from tensorkiln.compiler.memory import Plan, plan_memory
from tensorkiln.compiler.passes import optimize
from tensorkiln.errors import ArenaError, SliceError
from tensorkiln.machine import Machine
from tensorkiln.model_file import ModelFile
from tensorkiln.options import Options
from tensorkiln.support.folders import Files

# Runs a sliced bundle on a few inputs, and gives the steps of each run.
Stopwatch = Callable[[Files], Sequence[Run]]

_FINEST_GRAIN = 2000  # estimated cycles
_PAUSES_A_GRAIN = 6


def plan_model(model: ModelFile, options: Options) -> Plan:
    return _plan(optimize(import_model(model, options), options), catalog_for(options), options)


def estimate_cycles(model: ModelFile, options: Options, others: Sequence[Machine]) -> list[float]:
    """For one run on the options' own machine, and with the same kernels on each of the others."""
    steps = list(each_step(plan_model(model, options).program.units))
    own = sum(times * step.candidate.cycles for step, times in steps)
    return [own] + [
        sum(times * Estimate(step.kernel, machine).whole.cycles for step, times in steps)
        for machine in others
    ]


def compile_model(model: ModelFile, options: Options, stopwatch: Stopwatch) -> Files:
    identity = {"id": options.bundle_id(model), "model_id": model.id, "model_format": model.format}
    imported = import_model(model, options)
    with updatable(options.updatable):
        layers, catalog = optimize(imported, options), catalog_for(options)
        if not options.slice:
            return emit_bundle(_plan(layers, catalog, options), options, identity)
        # Estimates say where to cut, but only a measurement tells whether that is fine enough.
        limit = min(options.slice, MOST_CYCLES)
        grain = limit / 2
        while True:
            grain = max(grain, _FINEST_GRAIN)
            plan = _plan(layers, catalog, options, grain)
            slicing = Slicing(grain / _PAUSES_A_GRAIN, Timing(limit, {}))
            probe = emit_bundle(plan, options, identity, slicing)
            uses_float = json.loads(probe[MANIFEST])["uses_float"]
            efforts = [Effort.of(step.candidate, options.machine) for step in plan.program.steps]
            timing = Timing.measured(stopwatch(probe), limit, uses_float, efforts)
            if (longest := max(timing.costs.values())) <= limit:
                return emit_bundle(plan, options, identity, replace(slicing, timing=timing))
            if grain == _FINEST_GRAIN:
                unit = f"{options.cpu.unit} on {options.cpu.name}"
                raise SliceError(options.name, limit, longest, unit)
            grain *= 0.6 * limit / longest


def _plan(layers: Model, catalog: Catalog, options: Options, grain: float | None = None) -> Plan:
    def planned(catalog: Catalog, options: Options) -> Plan:
        program = with_bookkeeping(select_kernels(layers, catalog), options)
        if grain:
            calls = ShortCalls(catalog, grain)
            program, catalog = calls.program(program), calls.catalog
        return plan_memory(program, catalog, options)

    plan = planned(catalog, options)
    if options.external_io and (sparing := _sparing_inputs(plan, catalog)):
        with contextlib.suppress(ArenaError):  # the arena must not grow
            return planned(sparing, replace(options, ram_limit=plan.arena_bytes))
    return plan


def _sparing_inputs(plan: Plan, catalog: Catalog) -> Catalog | None:
    """If the plan makes a padded copy of an input, a catalog that does not."""
    inputs = {buffer for _, buffer in plan.program.inputs}
    readers = [step for step in plan.program.steps if inputs.intersection(buffers_read(step))]
    windows = {step.layer.window for step in readers if isinstance(step.layer, Windowed)}

    def copies(layer: Layer | None, candidate: Candidate) -> bool:
        return isinstance(layer, Windowed) and layer.window in windows and "padded" in candidate.key

    is_needed = any(copies(step.layer, step.candidate) for step in readers)
    return replace(catalog, objection=copies) if is_needed else None
