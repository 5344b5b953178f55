"""Lets a layer write its piece of a concatenation straight into place."""

from collections import Counter
from dataclasses import replace

from tensorkiln.compiler.kernels.portable.data_movement import Copy
from tensorkiln.compiler.kernels.program import (
    Buffer,
    Operand,
    Part,
    Program,
    Step,
    Unit,
    each_step,
    in_arena,
)
from tensorkiln.compiler.kernels.selection.catalog import Catalog


def join_in_place(program: Program, catalog: Catalog) -> Program:
    uses = Counter([*program.given, *program.kept])
    for step, _ in each_step(program.units):
        uses.update(part.buffer for part in in_arena(step.inputs + step.outputs + step.reserved))
    units: list[Unit] = []
    makers: dict[Operand, int] = {}
    for unit in program.units:
        if isinstance(unit, Step) and isinstance(unit.layer, Copy):
            (piece,), (place,) = unit.inputs, unit.outputs
            is_piece = isinstance(piece, Buffer) and piece in makers and uses[piece] == 2
            if is_piece and isinstance(place, Part):
                index = makers[piece]
                if maker := _redirected(units[index], unit.layer, place, catalog):
                    units[index] = maker
                    continue
        if isinstance(unit, Step) and len(unit.outputs) == 1:
            makers[unit.outputs[0]] = len(units)
        units.append(unit)
    return replace(program, units=units)


def _redirected(maker: Unit, copy: Copy, place: Part, catalog: Catalog) -> Step | None:
    assert isinstance(maker, Step)
    layer = maker.layer
    if copy.runs == 1 and place.offset % 4 == 0:
        return replace(maker, outputs=(place,))
    if layer := layer and layer.writing_between(copy.length, copy.pitch):
        return replace(maker, candidate=catalog.best(layer), layer=layer, outputs=(place,))
    return None
