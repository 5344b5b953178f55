"""The inner routine of a float convolution, for the FPU of a Cortex-M."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.compiler.ir.window_layers import FloatConv
from tensorkiln.compiler.kernels.loops.builder import KernelBuilder
from tensorkiln.compiler.kernels.loops.copiers import BlockCopier
from tensorkiln.compiler.kernels.loops.patches import Patches
from tensorkiln.compiler.kernels.loops.tiling import split_loop
from tensorkiln.compiler.kernels.portable.conv import SUMS_PARAMETERS, Chunk, SummingTile
from tensorkiln.compiler.kernels.routines import Address, Register, Routine
from tensorkiln.compiler.kernels.routines.instruction_sets import InstructionSet
from tensorkiln.compiler.kernels.routines.instruction_sets.thumb import FPU
from tensorkiln.machine import Machine

_UNROLL = 176
_LOAD_LENGTHS = {"float32": 1, "float16": 1.5, "bfloat16": 3, "int8": 3.5}  # for each weight
_SHAPES = ((4, 4), (5, 4), (3, 4), (2, 8), (1, 8), (1, 4), (4, 2), (4, 1), (1, 2))


def tiles(layer: FloatConv, machine: Machine) -> Iterator[SummingTile]:
    kind = _FusedTile if machine.hardware.dual_issue else _ScalarTile
    for pixels, block in _SHAPES if machine.hardware.fpu else ():
        if block % 2 == 0 or layer.weights.dtype == np.float32:  # others come in pairs
            yield kind(Patches(layer, pixels, BlockCopier()), block, _UNROLL, machine)


class FloatTile(SummingTile):
    """The loops around a step, in which one element of each patch meets a block of filters."""

    instruction_set: InstructionSet

    @property
    def stored(self) -> str:
        return str(self.layer.weights.dtype.name)

    @property
    @abstractmethod
    def step_length(self) -> int:
        """Roughly, in instructions."""

    @abstractmethod
    def new_sums(self, r: Routine) -> list[Register]: ...

    @abstractmethod
    def emit_step(
        self, r: Routine, sums: list[Register], inputs: list[Address], is_first: bool
    ) -> None:
        """The weights' pointer moves on."""

    @abstractmethod
    def emit_stores(self, r: Routine, sums: list[Register]) -> None:
        """The pointer to the sums moves on to the next block's."""

    def emit_sums(self, k: KernelBuilder, chunk: Chunk) -> None:
        length = self.patches.length
        r = Routine(self.instruction_set, self.machine, SUMS_PARAMETERS)
        head, turns, unroll = split_loop(length, min(self.unroll // self.step_length, 32))

        def emit_steps(steps: range) -> None:
            for step in steps:
                self.emit_step(r, totals, [Address(each, 4 * step) for each in pointers], step == 0)

        with r.repeat(r.count(3)):
            pointers = [r.plus(r.arguments[0], 4 * pixel * length) for pixel in range(self.pixels)]
            totals = self.new_sums(r)
            emit_steps(range(head))
            if turns:
                with r.repeat(turns):
                    emit_steps(range(head, head + unroll))
                    for each in pointers:
                        r.advance(each, 4 * unroll)
            self.emit_stores(r, totals)
        purpose = f"Blocks of {self.block} filters over {self.pixels} patch(es) of {length} floats."
        k.call(r.finish("sums", purpose, (self.key, self.pixels, self.block)), *chunk.arguments)


class _ScalarTile(FloatTile):
    """VFMA takes three cycles, and VMUL with VADD two, if no result is used at once."""

    key, method, instruction_set = "vmul-vadd", "VMUL and VADD", FPU
    _product_length = 2

    @property
    def step_length(self) -> int:
        loads = 1 + self.pixels + round(_LOAD_LENGTHS[self.stored] * self.block)
        return int(loads + self._product_length * self.pixels * self.block)

    def new_sums(self, r: Routine) -> list[Register]:
        return r.group("s", self.pixels * self.block)

    def emit_step(
        self, r: Routine, sums: list[Register], inputs: list[Address], is_first: bool
    ) -> None:
        factors = list(itertools.product(self._weights(r), [r("vldr", each) for each in inputs]))
        if is_first:
            for total, pair in zip(sums, factors, strict=True):
                r("vmul", *pair, to=total)
        else:
            self._accumulate(r, sums, factors)

    def _accumulate(
        self, r: Routine, sums: list[Register], factors: Sequence[Sequence[Register]]
    ) -> None:
        product = r("vmul", *factors[0])
        for total, following in itertools.zip_longest(sums, factors[1:]):
            last, product = product, following and r("vmul", *following)
            r("vadd", total, last, to=total)

    def _weights(self, r: Routine) -> list[Register]:
        stream, weights = r.arguments[1], list[Register]()
        if self.stored in ("float32", "float16"):
            count = self.block if self.stored == "float32" else self.block // 2
            words: list[Register] = r(
                "vldm", Address(stream, 4 * count, "after"), to=r.group("s", count)
            )
            return (
                words
                if self.stored == "float32"
                else [r(f"vcvt{h}", w) for w in words for h in "bt"]
            )
        for _ in range(self.block // 2):
            if self.stored == "int8":
                high, low = r("ldrsb", Address(stream, 1)), r("ldrsb", Address(stream, 2, "after"))
            else:
                low = r("lsl #", high := r("ldr", Address(stream, 4, "after")), 16)
                r("clear low half", high)
            weights += r("vmov", low, high, to=r.group("s", 2))
        return [r("vcvt", each) for each in weights] if self.stored == "int8" else weights

    def emit_stores(self, r: Routine, sums: list[Register]) -> None:
        r("vstm", sums, Address(r.arguments[2], 4 * len(sums), "after"))


class _FusedTile(_ScalarTile):
    """For cores that issue a load beside each VMLA, and hide its latency among other sums."""

    key, method = "vmla", "VMLA"
    _product_length = 1

    def _accumulate(
        self, r: Routine, sums: list[Register], factors: Sequence[Sequence[Register]]
    ) -> None:
        for total, pair in zip(sums, factors, strict=True):
            r("vmla", total, *pair)
