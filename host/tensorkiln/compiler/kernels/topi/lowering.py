"""The general path: a fused TOPI function is scheduled, then lowered to flat loops."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln.compiler.ir.graph import Tensor
from tensorkiln.compiler.ir.layers import Fused
from tensorkiln.compiler.kernels.program import Buffer, Kernel
from tensorkiln.compiler.kernels.topi.guards import guard_against_data
from tensorkiln.compiler.kernels.topi.opaque import revealed, with_opaque_data
from tensorkiln.compiler.kernels.weights.compact import WIDENERS, read_compactly
from tensorkiln.compiler.kernels.weights.settings import with_settings
from tensorkiln.compiler.tvm_adapter.refusals import refused_by_tvm
from tensorkiln.errors import UnsupportedError

MAX_LOCAL_BYTES = 32  # anything larger goes to the arena, not on the stack


def general_kernel(layer: Fused, compact: Mapping[int, Tensor]) -> Kernel:
    """`compact` are the arguments that are stored in another form than the function reads."""
    with refused_by_tvm():
        module = _remove_blocks(_schedule(with_opaque_data(layer.function)))
        guarded, helpers = guard_against_data(module["main"])
        guarded, scales = read_compactly(guarded, compact)
        module = _run(
            tvm.IRModule({"main": guarded.with_attr("target", tvm.target.Target("c"))}),
            tirx.transform.FlattenBuffer(),
            tirx.transform.NarrowDataType(32),
            tirx.transform.StmtSimplify(),
            tirx.transform.RemoveNoOp(),
            tirx.transform.LowerIntrin(),
        )
    helpers += tuple(WIDENERS.values())
    function = revealed(module["main"], layer.is_updatable)
    kernel = Kernel(layer.name, "TOPI", function, scales, helpers, layer.multiply_adds)
    return with_settings(_with_scratch(kernel))


def _schedule(function: Any) -> Any:
    """Keep intermediate tensors out of memory: a core this small has no cache to block for."""
    schedule = s_tir.Schedule(function, error_render_level="none")
    if (
        not isinstance(function.body, s_tir.SBlockRealize)
        or function.body.block.name_hint != "root"
    ):
        return schedule.mod
    # Each step is an optimization that TVM declines where it does not apply.
    root = schedule.get_sblock("root")
    for block in schedule.get_child_blocks(root):
        with contextlib.suppress(s_tir.ScheduleError):
            schedule.compute_inline(block)
    for block in schedule.get_child_blocks(root):
        if schedule.get(block).init is not None:
            _schedule_reduction(schedule, block)
    return schedule.mod


def _schedule_reduction(schedule: Any, block: Any) -> None:
    is_spatial = [axis.iter_type == tirx.IterVar.DataPar for axis in schedule.get(block).iter_vars]
    loops, consumers = schedule.get_loops(block), schedule.get_consumers(block)
    if len(loops) != len(is_spatial) or all(is_spatial):
        return
    outer = is_spatial.index(False)
    if outer and len(consumers) == 1 and schedule.get(consumers[0]).init is None:
        with contextlib.suppress(s_tir.ScheduleError):  # then the sums need a buffer
            schedule.reverse_compute_at(consumers[0], loops[outer - 1], preserve_unit_loops=True)
    with contextlib.suppress(s_tir.ScheduleError):
        schedule.decompose_reduction(block, loops[outer])


def _remove_blocks(module: Any) -> Any:
    passes = s_tir.transform
    return _run(
        module,
        passes.CanonicalizeLoop(),
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.CompactBufferAllocation(),
        passes.LowerMatchBuffer(),
        passes.StmtSimplify(),
        passes.LowerOpaqueBlock(),
    )


def _with_scratch(kernel: Kernel) -> Kernel:
    """Turn the function's large allocations into parameters."""
    hoisted: dict[Any, Buffer] = {}

    def hoist(allocation: Any) -> Any:
        buffer = allocation.buffer
        if not all(isinstance(size, tirx.IntImm) for size in buffer.shape):
            raise UnsupportedError("it needs a buffer whose size depends on the data")
        itemsize = np.dtype(str(buffer.dtype)).itemsize
        nbytes = math.prod(map(int, buffer.shape)) * itemsize
        if nbytes <= MAX_LOCAL_BYTES:
            return allocation
        hoisted[buffer] = Buffer(nbytes, max(itemsize, 4))
        return tirx.Evaluate(0)

    # Functions that TOPI writes by hand let each argument start at an offset. Ours start at 0.
    offsets = {b.elem_offset for b in kernel.function.params if isinstance(b.elem_offset, tirx.Var)}
    zeroed = tirx.Var, lambda var: tirx.const(0, str(var.ty)) if var in offsets else var
    body = tvm_ffi.structural_map(kernel.function.body, [(tirx.AllocBuffer, hoist), zeroed])
    function = tirx.PrimFunc([*kernel.function.params, *hoisted], body)
    return replace(kernel, function=function, own=(*kernel.own, *hoisted.values()))


def _run(module: Any, *passes: Any) -> Any:
    return tvm.transform.Sequential(passes)(module)
