"""Seeded inputs, for when a user gives none."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.tensors import Array, TensorSpec

# Without a scale, these types hold PCM samples and their energies.
_SOUND_RANGES = {"int16": 2**15 - 1, "uint32": 2**22, "uint64": 2**44}


def seeded_inputs(specs: Sequence[TensorSpec], count: int, seed: int = 0) -> list[Array]:
    """`count` samples for each input, along a new leading axis, in the input's own type.

    They mix smooth waves with noise at varied amplitudes, because on plain noise many classifiers
    saturate and give one answer whatever is wrong inside.
    """
    random = np.random.default_rng(seed)
    return [np.stack([_sample(spec, random) for _ in range(count)]) for spec in specs]


def _sample(spec: TensorSpec, random: np.random.Generator) -> Array:
    phase = sum(axis * random.uniform(0, 0.6) for axis in np.indices(spec.shape, sparse=True))
    wave, noise = np.sin(phase + random.uniform(0, 7)), random.uniform(-1, 1, spec.shape)
    smoothness, amplitude = random.uniform(0.2, 1), 2 ** random.uniform(-3, 0)
    signal = np.asarray(amplitude * (smoothness * wave + (1 - smoothness) * noise))
    if np.dtype(spec.dtype).kind == "f":
        return np.asarray(2 * signal, spec.dtype)
    if spec.scale is None and spec.dtype in _SOUND_RANGES:
        is_energy = np.dtype(spec.dtype).kind == "u"
        return np.asarray(_SOUND_RANGES[spec.dtype] * signal ** (1 + is_energy), spec.dtype)
    if spec.scale is None:  # may well be an index, so it stays small
        return np.asarray(signal > 0, spec.dtype)
    limits = np.iinfo(spec.dtype)
    half_range = (limits.max - limits.min) / 2
    is_one_sided = spec.zero_point == limits.min
    codes = spec.zero_point + half_range * (signal + amplitude * is_one_sided)
    return np.asarray(np.clip(np.rint(codes), limits.min, limits.max), spec.dtype)
