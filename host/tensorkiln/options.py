"""What a user can ask of the compiler."""

import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Self, TypedDict, Unpack

from tensorkiln.cpus import Cpu, find_cpu
from tensorkiln.errors import InputError
from tensorkiln.hardware import Hardware
from tensorkiln.model_file import ModelFile, PathLike
from tensorkiln.support.cache import digest, product_digest
from tensorkiln.tensors import Shape

GOALS = ("speed", "ram")
WEIGHT_TYPES = ("bfloat16", "float16")

# NAME.h is on the include path, where it must not hide a header of the C library or of ours.
_TAKEN = re.compile(
    r"assert|alloca|complex|ctype|endian|errno|fcntl|features|fenv|float|inttypes|limits|locale"
    r"|malloc|math|memory|newlib|picolibc|poll|reent|sched|setjmp|signal|strings?|time|unistd"
    r"|wchar|std(arg|bool|def|int|io|lib)|kiln(_.*)?",
    re.IGNORECASE,
)


class CompileKeywords(TypedDict, total=False):
    """The keywords of every function that takes a model."""

    name: str | None  # starts every C symbol; by default the file's stem
    shapes: Mapping[str, Sequence[int]] | None  # for inputs with symbolic axes
    weights: str | None  # "bfloat16" or "float16", to store float weights in half the flash
    microtvm: bool  # also emit microTVM's C interface
    optimize: str | None  # "speed", or "ram" for the smallest arena
    ram_limit: int | None  # the most bytes that the arena may take
    tuning: PathLike | None  # a file from `kiln tune`
    hardware: Hardware | Mapping[str, int | None] | None  # all of it, or the fields to override
    keep_dead_channels: bool  # compute even the channels that cannot change a result


@dataclass(frozen=True)
class Options:
    cpu: Cpu
    name: str
    shapes: Mapping[str, Shape]
    weights: str | None
    microtvm: bool
    keep_dead_channels: bool
    optimize: str
    ram_limit: int | None
    schedules: Mapping[str, str]  # by task, from a tuning file
    hardware: Hardware = field(repr=False)

    @classmethod
    def resolve(cls, model: ModelFile, cpu: str, **keywords: Unpack[CompileKeywords]) -> Self:
        if unknown := keywords.keys() - CompileKeywords.__annotations__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        name = keywords.get("name")
        if name is None:
            name = identifier(model.path.stem)
        elif name != identifier(name):
            raise InputError(f"{name!r} cannot name C files and symbols; try {identifier(name)!r}")
        given = sorted((keywords.get("shapes") or {}).items())
        shapes = {key: tuple(map(int, shape)) for key, shape in given}
        if (weights := keywords.get("weights")) not in (None, *WEIGHT_TYPES):
            raise InputError(
                f"weights can be stored as {' or '.join(WEIGHT_TYPES)}, not {weights!r}"
            )
        if (goal := keywords.get("optimize") or "speed") not in GOALS:
            raise InputError(f"one can optimize for {' or '.join(GOALS)}, not for {goal!r}")
        limit = keywords.get("ram_limit")
        if limit is not None and not (isinstance(limit, Integral) and limit > 0):
            raise InputError(f"the RAM limit must be a positive number of bytes, not {limit!r}")
        switches = bool(keywords.get("microtvm")), bool(keywords.get("keep_dead_channels"))
        core, tuning = find_cpu(cpu), keywords.get("tuning")
        return cls(
            *(core, name, shapes, weights, *switches, goal),
            limit and int(limit),
            _schedules(Path(tuning), model, cpu) if tuning else {},
            core.hardware.overridden(keywords.get("hardware")),
        )

    def bundle_id(self, model: ModelFile) -> str:
        """The same on every board, so that it can be told with no board at hand."""
        return digest(product_digest(), model.id, self)


def _schedules(path: Path, model: ModelFile, cpu: str) -> dict[str, str]:
    from tensorkiln.records import Records

    records = Records.read(path)
    if records.cpu != cpu:
        message = f"{path} was tuned for another core, {records.cpu}, so it is not used for {cpu}"
        warnings.warn(message, stacklevel=2)
        return {}
    if records.model_id != model.id:
        message = f"{path} was tuned for another model, or another version of {records.model}"
        warnings.warn(f"{message}; it applies only to layers of the same shape", stacklevel=2)
    return records.schedules


def identifier(text: str) -> str:
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"\W+", "_", ascii_text).strip("_")
    if not name[:1].isalpha() or _TAKEN.fullmatch(name):
        name = f"model_{name}".rstrip("_")
    return name
