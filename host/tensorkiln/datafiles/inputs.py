"""From the paths that --input names to one array for each of a model's inputs."""

import io
import warnings
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tensorkiln.datafiles.tables import read_numbers
from tensorkiln.errors import InputError, summary
from tensorkiln.tensors import Array, TensorSpec, order_inputs, unique_names

_KINDS = {".npy": "npy", ".npz": "npz", ".bin": "bin", ".csv": "table", ".tsv": "table"}
_KINDS |= dict.fromkeys([".png", ".jpg", ".jpeg"], "image")

# Gives a file's data for an input, told also whether that is the model's only one.
_Reader = Callable[[TensorSpec, bool], Array]


@dataclass(frozen=True)
class Conversion:
    """What a user asks to be done with the data. Nothing is, unasked."""

    resize: bool = False
    scale: float | None = None
    offset: float | None = None
    bin_type: str | None = None  # of raw files, if not the input's own


class InputFiles:
    """Reads the files at once, so that a bad one is found before a board is flashed."""

    def __init__(self, paths: Sequence[Path], conversion: Conversion) -> None:
        self._paths, self._conversion = paths, conversion
        self._files = [_listed(path) if path.is_dir() else [path] for path in paths]
        self._readers = [list(map(self._open, files)) for files in self._files]
        self.sample_names: list[str] = []  # once the arrays are made, if they come from a folder

    def arrays(self, specs: Sequence[TensorSpec]) -> list[Array]:
        sources = list(zip(self._paths, self._files, self._readers, strict=True))
        if len(sources) == 1 and _kind(self._files[0][0]) == "npz":
            sources *= len(specs)
        arrays, ordered = [], order_inputs(specs, sources, {})
        for spec, name, (path, files, readers) in zip(
            specs, unique_names(specs), ordered, strict=True
        ):
            parts = [read(replace(spec, name=name), len(specs) == 1) for read in readers]
            arrays.append(
                self._scaled(self._joined(spec, files, parts) if path.is_dir() else parts[0])
            )
        return arrays

    def _open(self, path: Path) -> _Reader:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        match _kind(path):
            case "bin":
                return lambda spec, _: _raw(path, data, spec, self._conversion.bin_type)
            case "table":
                rows = read_numbers(path, data)
                return lambda spec, _: _rows(path, rows, spec)
            case "image":
                from tensorkiln.datafiles.images import pixels, read_image  # slow to import

                image = read_image(path, data)
                return lambda spec, _: pixels(path, image, spec, self._conversion.resize)
        arrays = _numpy(path, data)
        return lambda spec, is_only: _member(path, arrays, spec.name, is_only)

    def _joined(self, spec: TensorSpec, files: list[Path], parts: list[Array]) -> Array:
        samples, self.sample_names = [], []
        for file, part in zip(files, parts, strict=True):
            core = spec.shape[1:] if spec.shape[:1] == (1,) else spec.shape
            if part.shape[part.ndim - len(core) :] != core:
                raise InputError(f"{file} has the shape {part.shape}, but input {spec} is needed")
            if _kind(file) != "table" and part.dtype.kind != parts[0].dtype.kind:
                raise InputError(f"{file} holds {part.dtype}, but {files[0].name} {parts[0].dtype}")
            samples.append(part.reshape(-1, *core))
            count = len(samples[-1])
            self.sample_names += [
                f"{file.name}[{i}]" if count > 1 else file.name for i in range(count)
            ]
        return np.concatenate(samples)

    def _scaled(self, array: Array) -> Array:
        scale, offset = self._conversion.scale, self._conversion.offset
        if (scale is None and offset is None) or array.dtype.kind not in "biuf":
            return array
        result = array.astype(np.float64) * (1 if scale is None else scale) + (offset or 0)
        # Integers that are only shifted could still be raw codes.
        stays_whole = scale is None and array.dtype.kind != "f" and float(offset or 0).is_integer()
        return result.astype(np.int64) if stays_whole else result


def _kind(path: Path) -> str:
    return _KINDS.get(path.suffix.lower(), "npy")


def _listed(folder: Path) -> list[Path]:
    """The files of its commonest kind, in the order of their names. Labels may lie beside them."""
    try:
        files = sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    kinds = [_kind(path) for path in files if path.suffix.lower() in _KINDS]
    if not kinds:
        raise InputError(f"{folder} holds no file that ends in {', '.join(_KINDS)}")
    kind = max(sorted(kinds), key=kinds.count)
    taken = [path for path in files if _KINDS.get(path.suffix.lower()) == kind]
    if left := [path.name for path in sorted(set(files) - set(taken))]:
        warnings.warn(
            f"{len(left)} file(s) in {folder} are left out, such as {left[0]}", stacklevel=2
        )
    return taken


def _numpy(path: Path, data: bytes) -> dict[str, Array] | Array:
    is_archive = _kind(path) == "npz"
    try:
        if is_archive:
            return dict(np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False))
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, MemoryError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        others = (
            "" if path.suffix.lower() in _KINDS else f" Other inputs end in {', '.join(_KINDS)}."
        )
        raise InputError(
            f"{path} is not a .{_kind(path)} file of numbers: {summary(error)}{others}"
        ) from None


def _member(path: Path, arrays: dict[str, Array] | Array, name: str, is_only: bool) -> Array:
    """A lone array can only be for a model's only input."""
    if not isinstance(arrays, dict):
        return arrays
    if name in arrays or (is_only and len(arrays) == 1):
        return np.asarray(arrays.get(name, next(iter(arrays.values()))))
    raise InputError(f"{path} has no array named {name!r}, only {', '.join(arrays) or 'nothing'}")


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
    return flat.reshape(-1, *(spec.shape[1:] if spec.shape[:1] == (1,) else spec.shape))
