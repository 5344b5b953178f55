"""What a user can say about how data becomes a model's input."""

import csv
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.support.arguments import positive, ratio
from tensorkiln.support.keywords import option
from tensorkiln.support.validation import Must
from tensorkiln.tensors import Values

_BinType = Literal["uint8", "int8", "uint16", "int16", "int32", "float32", "float64"]
_Finite = Annotated[float, Must("be a number", allow_inf_nan=False)]
_PerChannel = Annotated[
    tuple[_Finite, ...], Must("be a number, or one for each channel", min_length=1)
]


def _ratios(text: str) -> list[float]:
    return [ratio(each.strip()) for each in text.strip("[]() ").split(",")]


def _flat(value: Any) -> list[Any]:
    return list(np.asarray(value, object).flat)


def _factors(value: Any) -> list[Any]:
    if 0 in (numbers := _flat(value)):
        raise InputError(
            "a scale or a std cannot be 0; commas divide channels, and points decimals"
        )
    return numbers


_LIST: dict[str, Any] = {"type": _ratios, "metavar": "X,…", "page": "data.md#scaling"}


def names(value: Any) -> tuple[str, ...]:
    """From a list, or from a line of a CSV file."""
    listed = next(csv.reader([value], skipinitialspace=True)) if isinstance(value, str) else value
    return tuple(str(name).strip() for name in listed)


@dataclass(frozen=True)
class Conversion:
    """Whatever is not given here comes from the model's file, if that says."""

    resize: bool = option("Stretches images to the input's size.", default=False)
    scale: _PerChannel | None = option(
        "Multiplies the data by this, such as 1/255, or each channel by its own.",
        convert=_factors,
        **_LIST,
    )
    offset: _PerChannel | None = option(
        "Adds this to the data, after that.", convert=_flat, **_LIST
    )
    mean: _PerChannel | None = option(
        "Subtracts this, as PyTorch's Normalize does. Pixels are first divided by 255.",
        convert=_flat,
        **_LIST,
    )
    std: _PerChannel | None = option("Divides by this, after that.", convert=_factors, **_LIST)
    columns: tuple[str, ...] | None = option(
        "Takes these columns of a table, in this order.",
        convert=names,
        metavar="NAME,…",
        page="data.md#tables",
    )
    bin_type: _BinType | None = option(
        f"Gives the type of .bin files, if not the input's own: {', '.join(get_args(_BinType))}.",
        metavar="TYPE",
    )
    sample_rate: Annotated[int, Must("be a positive number of hertz", gt=0)] | None = option(
        "Says which rate the model wants. WAV files of other rates are resampled.",
        type=positive(int),
        metavar="HZ",
        page="data.md#sound",
    )
    hop: Annotated[int, Must("be a positive number of samples", gt=0)] | None = option(
        "Starts the windows of a WAV file so many samples apart. By default they abut.",
        type=positive(int),
        metavar="N",
    )
    pad: bool = option("Fills a WAV file that is too short with silence.", default=False)
    values: Values | None = option(
        "Says whether the numbers for a quantized input are its codes or real values.",
    )

    @property
    def states_scaling(self) -> bool:
        return any(each is not None for each in (self.scale, self.offset, self.mean, self.std))
