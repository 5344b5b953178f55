"""What a user can say about how data becomes a model's input."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.support.arguments import positive, ratio
from tensorkiln.support.keywords import counted, option
from tensorkiln.tensors import Values

_BIN_TYPES = ("uint8", "int8", "uint16", "int16", "int32", "float32", "float64")
PerChannel = float | Sequence[float] | None


def _ratios(text: str) -> list[float]:
    return [ratio(each.strip()) for each in text.strip("[]() ").split(",")]


def _numbers(value: Any) -> tuple[float, ...]:
    try:
        numbers = np.asarray(value, np.float64).ravel()
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if not (numbers.size and np.isfinite(numbers).all()):
        raise InputError(f"scaling takes a number, or one for each channel, not {value!r}")
    return tuple(numbers.tolist())


def _factors(value: Any) -> tuple[float, ...]:
    if not all(numbers := _numbers(value)):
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
    scale: PerChannel = option(
        "Multiplies the data by this, such as 1/255, or each channel by its own.",
        check=_factors,
        **_LIST,
    )
    offset: PerChannel = option("Adds this to the data, after that.", check=_numbers, **_LIST)
    mean: PerChannel = option(
        "Subtracts this, as PyTorch's Normalize does. Pixels are first divided by 255.",
        check=_numbers,
        **_LIST,
    )
    std: PerChannel = option("Divides by this, after that.", check=_factors, **_LIST)
    columns: str | Sequence[str] | None = option(
        "Takes these columns of a table, in this order.",
        check=names,
        metavar="NAME,…",
        page="data.md#tables",
    )
    bin_type: str | None = option(
        f"Gives the type of .bin files, if not the input's own: {', '.join(_BIN_TYPES)}.",
        choices=_BIN_TYPES,
        metavar="TYPE",
    )
    sample_rate: int | None = option(
        "Says which rate the model wants. WAV files of other rates are resampled.",
        check=counted("the sample rate", "hertz"),
        type=positive(int),
        metavar="HZ",
        page="data.md#sound",
    )
    hop: int | None = option(
        "Starts the windows of a WAV file so many samples apart. By default they abut.",
        check=counted("the hop", "samples"),
        type=positive(int),
        metavar="N",
    )
    pad: bool = option("Fills a WAV file that is too short with silence.", default=False)
    values: Values | None = option(
        "Says whether the numbers for a quantized input are its codes or real values.",
        choices=("raw", "real"),
    )

    @property
    def states_scaling(self) -> bool:
        return any(each is not None for each in (self.scale, self.offset, self.mean, self.std))
