"""WAV files, as the windows of samples that an input takes."""

import io
import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

from tensorkiln.errors import InputError
from tensorkiln.tensors import Array, TensorSpec, Values

_MOST_CHANNELS = 8  # a longer axis of an input is taken for time


@dataclass(frozen=True)
class Sound:
    path: Path
    frames: Array  # [time, channel], within ±1
    rate: int

    @classmethod
    def read(cls, path: Path, data: bytes) -> "Sound":
        try:
            return cls(path, *soundfile.read(io.BytesIO(data), always_2d=True))
        except soundfile.LibsndfileError as error:
            raise InputError(f"{path} cannot be read as a WAV file: {error.error_string}") from None

    def windows(self, spec: TensorSpec, hop: int | None, values: Values | None) -> Array:
        """[window, *shape]. There are none if the sound is too short."""
        is_planar = self._is_planar(spec)
        length = spec.count // self.frames.shape[1]
        samples = _for_input(self.frames, spec, values)
        if len(samples) < length:
            return np.empty((0, *spec.shape), samples.dtype)
        windows = sliding_window_view(samples, length, axis=0)[:: hop or length]
        return (windows if is_planar else windows.swapaxes(1, 2)).reshape(-1, *spec.shape)

    def _is_planar(self, spec: TensorSpec) -> bool:
        axes, channels = [size for size in spec.shape if size != 1], self.frames.shape[1]
        wanted = min(axes) if len(axes) == 2 and min(axes) <= _MOST_CHANNELS else 1
        if channels == wanted or (len(axes) < 3 and channels == spec.count):
            return bool(axes) and axes[-1] != channels
        if wanted == 1:
            raise InputError(
                f"{self.path} has {channels} channels, but input {spec} takes one. Mix them or "
                f"pick one, as `sox {self.path.name} mono.wav remix 1` does."
            )
        raise InputError(f"{self.path} has {channels} channel(s), but input {spec} takes {wanted}")


def _for_input(real: Array, spec: TensorSpec, values: Values | None) -> Array:
    """PCM codes of the input's own width, or else real values."""
    is_pcm = spec.scale is None or values == "raw" or (spec.dtype == "int16" and values is None)
    if np.dtype(spec.dtype).kind not in "iu" or not is_pcm:
        return real.astype(np.float32)
    if (
        spec.scale
        and not values
        and not any(math.isclose(spec.scale, s, rel_tol=0.01) for s in (1, 2**-15))
    ):
        warnings.warn(
            f"input {spec.name} gets the sound's PCM codes, though its scale is {spec.scale:.4g}. "
            "If the model was trained on samples within ±1, give --values real.",
            stacklevel=2,
        )
    limits = np.iinfo(spec.dtype)
    half = (limits.max - limits.min + 1) // 2
    codes = np.rint(np.nan_to_num(real) * half) + (limits.min + half)
    return np.asarray(np.clip(codes, limits.min, limits.max), spec.dtype)
