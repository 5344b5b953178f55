"""From the paths that --input names to one array for each of a model's inputs."""

import io
import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tensorkiln.datafiles.folders import KINDS, kind_of, listed
from tensorkiln.datafiles.tables import read_numbers
from tensorkiln.errors import InputError, summary
from tensorkiln.support.arguments import positive, ratio
from tensorkiln.support.keywords import counted, option
from tensorkiln.tensors import Array, TensorSpec, Values, order_inputs, unique_names

_BIN_TYPES = ("uint8", "int8", "uint16", "int16", "int32", "float32", "float64")

# Gives a file's data for an input, told also whether that is the model's only one.
_Reader = Callable[[TensorSpec, bool], Array]


@dataclass(frozen=True)
class Conversion:
    """What a user asks to be done with the data. Nothing is, unasked."""

    resize: bool = option("Stretches images to the input's size.", default=False)
    scale: float | None = option(
        "Multiplies the data by this, such as 1/255.", type=ratio, metavar="X"
    )
    offset: float | None = option("Adds this to the data, after that.", type=ratio, metavar="X")
    bin_type: str | None = option(
        f"Gives the type of .bin files, if not the input's own: {', '.join(_BIN_TYPES)}.",
        choices=_BIN_TYPES,
        metavar="TYPE",
    )
    hop: int | None = option(
        "Starts the windows of a WAV file so many samples apart. By default they abut.",
        check=counted("the hop", "samples"),
        type=positive(int),
        metavar="N",
    )
    values: Values | None = option(
        "Says whether the numbers for a quantized input are its codes or real values.",
        choices=("raw", "real"),
    )

    def scaled(self, array: Array) -> Array:
        scale, offset = self.scale, self.offset
        if (scale is None and offset is None) or array.dtype.kind not in "biuf":
            return array
        result = array.astype(np.float64) * (1 if scale is None else scale) + (offset or 0)
        # Integers that are only shifted could still be raw codes.
        stays_whole = scale is None and array.dtype.kind != "f" and float(offset or 0).is_integer()
        return result.astype(np.int64) if stays_whole else result


@dataclass(frozen=True)
class Origin:
    """Where a sample comes from."""

    file: Path
    name: str  # within its folder, and numbered if the file has several
    subfolder: str | None


class InputFiles:
    """Reads the files at once, so that a bad one is found before a board is flashed.

    For a data set, subfolders are classes, and many paths may serve a model's only input.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        conversion: Conversion,
        is_data_set: bool = False,
        ignored: tuple[Path, ...] = (),
    ) -> None:
        self._paths, self._conversion, self._is_data_set = paths, conversion, is_data_set
        self._files = [listed(p, is_data_set, ignored) if p.is_dir() else [p] for p in paths]
        self._rates: dict[int, Path] = {}
        self._readers = {file: self._open(file) for files in self._files for file in files}
        self.origins: list[Origin] = []  # once the arrays are made, if they come from many files
        if conversion.hop and not self._rates:
            raise InputError("--hop is for WAV files, and the input has none")
        if len(self._rates) > 1:
            rates = " and ".join(f"{path} {rate:,} Hz" for rate, path in self._rates.items())
            warnings.warn(
                f"the sounds have different rates, and none is resampled: {rates}", stacklevel=2
            )

    @property
    def sample_names(self) -> list[str]:
        return [origin.name for origin in self.origins]

    def arrays(self, specs: Sequence[TensorSpec]) -> list[Array]:
        sources = [
            [(path, file) for file in files]
            for path, files in zip(self._paths, self._files, strict=True)
        ]
        if self._is_data_set and len(specs) == 1 < len(sources):
            shared = Path(os.path.commonpath([path.absolute() for path in self._paths]))
            sources = [[(shared, file) for source in sources for _, file in source]]
        elif len(sources) == 1 and kind_of(self._files[0][0]) == "npz":
            sources *= len(specs)
        arrays, ordered = [], order_inputs(specs, sources, {})
        for spec, name, source in zip(specs, unique_names(specs), ordered, strict=True):
            named = replace(spec, name=name)
            parts = [self._readers[file](named, len(specs) == 1) for _, file in source]
            if kind_of(source[0][1]) == "sound":
                _check_lengths([file for _, file in source], parts, spec)
            is_one_file = source[0][0] == source[0][1]
            arrays.append(
                self._conversion.scaled(
                    parts[0] if is_one_file else self._joined(spec, source, parts)
                )
            )
        return arrays

    def _open(self, path: Path) -> _Reader:
        data, conversion = read_bytes(path), self._conversion
        match kind_of(path):
            case "bin":
                return lambda spec, _: _raw(path, data, spec, conversion.bin_type)
            case "table":
                rows = read_numbers(path, data)
                return lambda spec, _: _rows(path, rows, spec)
            case "image":
                from tensorkiln.datafiles.images import pixels, read_image  # slow to import

                image = read_image(path, data)
                return lambda spec, _: pixels(path, image, spec, conversion.resize)
            case "sound":
                from tensorkiln.datafiles.sounds import Sound

                sound = Sound.read(path, data)
                self._rates.setdefault(sound.rate, path)
                return lambda spec, _: _samples(
                    sound.windows(spec, conversion.hop, conversion.values), spec
                )
        arrays = read_numpy(path, data)
        return lambda spec, is_only: _member(path, arrays, spec, is_only)

    def _joined(
        self, spec: TensorSpec, source: list[tuple[Path, Path]], parts: list[Array]
    ) -> Array:
        samples, self.origins, core = [], [], _core(spec)
        for (folder, file), part in zip(source, parts, strict=True):
            if part.shape[part.ndim - len(core) :] != core:
                raise InputError(f"{file} has the shape {part.shape}, but input {spec} is needed")
            if kind_of(file) != "table" and part.dtype.kind != parts[0].dtype.kind:
                raise InputError(
                    f"{file} holds {part.dtype}, but {source[0][1].name} {parts[0].dtype}"
                )
            samples.append(part.reshape(-1, *core))
            within, count = file.absolute().relative_to(folder.absolute()), len(samples[-1])
            name, subfolder = within.as_posix(), within.parts[0] if within.parent.parts else None
            self.origins += [
                Origin(file, f"{name}[{i}]" if count > 1 else name, subfolder) for i in range(count)
            ]
        return np.concatenate(samples)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _check_lengths(files: list[Path], windows: list[Array], spec: TensorSpec) -> None:
    short = [file for file, part in zip(files, windows, strict=True) if not part.size]
    if len(short) == len(files):
        raise InputError(
            f"{short[0]} is shorter than one window of input {spec}; pad it with silence"
        )
    if short:
        message = (
            f"{len(short)} sound(s) shorter than input {spec} are left out, such as {short[0]}"
        )
        warnings.warn(message, stacklevel=2)


def _core(spec: TensorSpec) -> tuple[int, ...]:
    """Its shape without a batch axis of 1."""
    return spec.shape[1:] if spec.shape[:1] == (1,) else spec.shape


def read_numpy(path: Path, data: bytes) -> dict[str, Array] | Array:
    is_archive = kind_of(path) == "npz"
    try:
        if is_archive:
            return dict(np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False))
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, MemoryError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        others = "" if path.suffix.lower() in KINDS else f" Other inputs end in {', '.join(KINDS)}."
        raise InputError(
            f"{path} is not a .{kind_of(path)} file of numbers: {summary(error)}{others}"
        ) from None


def _member(path: Path, arrays: dict[str, Array] | Array, spec: TensorSpec, is_only: bool) -> Array:
    """A model's only input also takes a lone array, or the only one of its shape."""
    if not isinstance(arrays, dict):
        return arrays
    core = _core(spec)
    fitting = [
        a for a in arrays.values() if len(arrays) == 1 or a.shape[a.ndim - len(core) :] == core
    ]
    if spec.name in arrays or (is_only and len(fitting) == 1):
        return arrays[spec.name] if spec.name in arrays else fitting[0]
    names = ", ".join(arrays) or "nothing"
    raise InputError(f"{path} has no array named {spec.name!r}, only {names}")


def _raw(path: Path, data: bytes, spec: TensorSpec, dtype: str | None) -> Array:
    element = np.dtype(dtype or spec.dtype).newbyteorder("<")
    size = spec.count * element.itemsize
    if not size or len(data) % size:
        raise InputError(
            f"{path} has {len(data):,} bytes, but a sample of input {spec} as {element.name} has "
            f"{size:,}; --bin-type gives the file's type"
        )
    return _samples(np.frombuffer(data, element), spec)


def _rows(path: Path, rows: Array, spec: TensorSpec) -> Array:
    if rows.shape[1] != spec.count:
        raise InputError(
            f"{path} has {rows.shape[1]:,} value(s) on each row, but a sample of input {spec} has "
            f"{spec.count:,}"
        )
    return _samples(rows, spec)


def _samples(flat: Array, spec: TensorSpec) -> Array:
    if flat.size == spec.count:
        return flat.reshape(spec.shape)
    return flat.reshape(-1, *_core(spec))
