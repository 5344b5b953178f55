"""Data is read as it is used."""

import tracemalloc
import zipfile

import numpy as np
import pytest
import soundfile
from PIL import Image

from tensorkiln.batches import Batch
from tensorkiln.datafiles import Conversion, Inputs
from tensorkiln.tensors import TensorSpec

IMAGE = TensorSpec("x", "float32", (1, 224, 224, 3))


@pytest.fixture(autouse=True)
def within_16_megabytes():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16e6


def test_photographs(tmp_path):
    for index in range(60):
        Image.new("RGB", (224, 224), (index,) * 3).save(tmp_path / f"{index}.png")
    batch = Inputs(tmp_path, Conversion(scale=1)).batch([IMAGE])
    assert [sample.mean() for (sample,) in batch] == list(range(60))


def test_a_large_array_in_either_kind_of_file(tmp_path):
    array = np.broadcast_to(np.arange(40, dtype="f4")[:, None, None, None], (40, 224, 224, 3))
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", array.shape)[:] = array
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    for name in ("x.npy", "x.npz"):
        batch = Inputs(tmp_path / name, Conversion()).batch([IMAGE])
        assert [sample.mean() for (sample,) in batch] == list(range(40))


def test_every_window_of_a_minute(tmp_path):
    codes = (np.arange(60 * 16000, dtype="i4") % 30011).astype(np.int16)
    soundfile.write(tmp_path / "a.wav", codes, 16000)
    batch = Inputs(tmp_path / "a.wav", Conversion(hop=1)).batch(
        [TensorSpec("x", "int16", (16000,))]
    )
    assert len(batch) == 944_001
    for start in (0, 1, 500_003, 944_000):
        np.testing.assert_array_equal(batch[start][0], codes[start : start + 16000])


def test_results_that_would_fill_the_memory():
    spec = TensorSpec("x", "float32", (1,))
    batch = Batch([spec], [np.zeros((230, 1))])
    (results,) = batch.collect([IMAGE], ([np.full(IMAGE.shape, i, "f4")] for i in range(230)))
    assert results[:, 0, -1, -1, -1].tolist() == list(range(230))
