"""A run's results: the file that --output names, and the best classes."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.support.folders import check_file, write_file
from tensorkiln.tensors import Array, TensorSpec, unique_names

_SIGNATURE = b"Written by Tensorkiln"


def check_output(path: Path) -> None:
    """Before the run, so that no result is lost to a bad path."""
    check_file(path, _is_ours)


def write_outputs(path: Path, specs: Sequence[TensorSpec], arrays: Sequence[Array]) -> None:
    """As numpy.savez, which cannot take every name, nor sign the file."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = _SIGNATURE
        for name, array in zip(unique_names(specs), arrays, strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    write_file(path, buffer.getvalue(), _is_ours)


def top_classes(
    spec: TensorSpec, array: Array, labels: Sequence[str] | None, count: int
) -> list[list[dict[str, Any]]]:
    """For each sample, the best classes with their real scores."""
    return [
        [
            {"index": i, "label": labels[i] if labels else str(i), "score": float(scores[i])}
            for i in np.argsort(-scores, kind="stable")[:count].tolist()
        ]
        for scores in spec.dequantize(array).astype(np.float64).reshape(-1, spec.count)
    ]


def check_labels(path: Path, labels: Sequence[str], specs: Sequence[TensorSpec]) -> None:
    if all(spec.count != len(labels) for spec in specs):
        sizes = ", ".join(f"{spec.name} has {spec.count:,}" for spec in specs)
        raise InputError(
            f"{path} has {len(labels):,} labels, but no output has as many values: {sizes}. "
            "It needs one label on each line, and no header."
        )


def _is_ours(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _SIGNATURE
    except (OSError, zipfile.BadZipFile):
        return False
