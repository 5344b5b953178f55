"""Packs constants into the words that a routine reads one after another."""

import numpy as np

from tensorkiln.tensors import Array


def pack_halves(low: Array, high: Array) -> Array:
    return np.asarray((low & 0xFFFF) | (high & 0xFFFF) << 16)


def word_stream(*parts: Array) -> Array:
    """[block, word]: for each block along the first axis, its words from each part in turn."""
    rows = [part.reshape(len(part), -1).astype(np.int64) for part in parts]
    return np.concatenate(rows, axis=1).astype(np.uint32)


def bytes_as_words(values: Array) -> Array:
    """[block, word], in little-endian order. Each block has a multiple of four bytes."""
    return np.ascontiguousarray(values.reshape(len(values), -1), np.int8).view("<u4")
