"""What a user can ask of the compiler."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Self, TypedDict, Unpack

from tensorkiln.cache import digest, product_digest
from tensorkiln.cpus import Cpu, find_cpu
from tensorkiln.errors import InputError
from tensorkiln.model_file import ModelFile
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
    keep_dead_channels: bool  # compute even the channels that cannot change a result


@dataclass(frozen=True)
class Options:
    cpu: Cpu
    name: str
    shapes: Mapping[str, Shape]
    weights: str | None
    microtvm: bool
    keep_dead_channels: bool = False
    optimize: str = "speed"
    ram_limit: int | None = None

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
        return cls(find_cpu(cpu), name, shapes, weights, *switches, goal, limit and int(limit))

    def bundle_id(self, model: ModelFile) -> str:
        return digest(product_digest(), model.id, self)


def identifier(text: str) -> str:
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"\W+", "_", ascii_text).strip("_")
    if not name[:1].isalpha() or _TAKEN.fullmatch(name):
        name = f"model_{name}".rstrip("_")
    return name
