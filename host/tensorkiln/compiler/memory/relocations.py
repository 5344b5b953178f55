"""Each output that overlaps its input starts lower in the arena. A relocation copies it back up."""

from dataclasses import replace

from tensorkiln.compiler.kernels.portable.data_movement import Relocate
from tensorkiln.compiler.kernels.program import (
    Buffer,
    Part,
    Program,
    Repeat,
    Step,
    Unit,
    buffers_read,
    each_step,
)
from tensorkiln.compiler.kernels.selection.catalog import Catalog
from tensorkiln.compiler.memory.placement import Offsets, Placement


def movable(program: Program) -> dict[Buffer, Unit]:
    """With the last reader of each, before which it would be relocated."""
    last_readers = {buffer: unit for unit in program.units for buffer in buffers_read(unit)}
    return {
        buffer: unit
        for buffer, unit in last_readers.items()
        if (isinstance(unit, Step) or unit.is_stream) and buffer.nbytes >= Relocate.BLOCK
    }


def with_relocations(
    program: Program, placement: Placement, catalog: Catalog
) -> tuple[Program, Offsets]:
    readers, offsets, units = movable(program), dict(placement.offsets), list[Unit]()
    for given in program.units:
        unit, origins = given, next(each_step([given]))[0].origins
        # The placement lists the last relocation first.
        for old in (
            buffer for buffer in reversed(placement.relocations) if readers[buffer] is given
        ):
            new, layer = Buffer(old.nbytes, old.alignment), Relocate(old.nbytes)
            unit, offsets[new] = _reading(unit, old, new), placement.relocations[old]
            candidate = catalog.best(layer)
            units.append(Step(candidate, origins, (old,), (new,), layer=layer, is_chore=True))
        units.append(unit)
    return replace(program, units=units), offsets


def _reading(unit: Unit, old: Buffer, new: Buffer) -> Unit:
    if isinstance(unit, Repeat):
        return replace(unit, body=[_reading(each, old, new) for each in unit.body])
    inputs = [new if operand is old else operand for operand in unit.inputs]
    moved = [
        replace(p, buffer=new) if isinstance(p, Part) and p.buffer is old else p for p in inputs
    ]
    return replace(unit, inputs=tuple(moved))
