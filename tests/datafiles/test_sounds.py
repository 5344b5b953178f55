"""WAV files, written by Python's own `wave` where it can."""

import wave

import numpy as np
import pytest
import soundfile

from tensorkiln.datafiles import Conversion, InputFiles
from tensorkiln.errors import InputError
from tensorkiln.tensors import TensorSpec

CODES = np.int16([0, 256, -256, 32512, -32768, 512, 768, 1024, -1024, 2048])
PCM, REAL = TensorSpec("x", "int16", (1, 4)), TensorSpec("x", "float32", (1, 4))


def saved(path, codes=CODES, width=2, rate=16000):
    wide = (codes.astype("<i4") << 16).reshape(-1, 1).view(np.uint8)[:, 4 - width :]
    with wave.open(str(path), "wb") as file:
        file.setparams((codes[0].size, width, rate, 0, "NONE", ""))
        file.writeframes((wide ^ 128 if width == 1 else wide).tobytes())
    return path


def read(path, spec, **conversion):
    return InputFiles([path], Conversion(**conversion)).arrays([spec])[0]


@pytest.mark.parametrize("width", [1, 2, 3, 4, "FLOAT", "DOUBLE"])
def test_every_depth_gives_codes_for_int16_and_a_unit_range_for_float(tmp_path, width):
    if isinstance(width, str):
        soundfile.write(tmp_path / "a.WAV", CODES / 32768, 16000, width)
    else:
        saved(tmp_path / "a.WAV", width=width)
    windows = CODES[:8].reshape(2, 4)
    np.testing.assert_array_equal(read(tmp_path / "a.WAV", PCM), windows, strict=True)
    np.testing.assert_array_equal(read(tmp_path / "a.WAV", REAL), windows / 32768)


def test_windows_are_a_hop_apart(tmp_path):
    path = saved(tmp_path / "a.wav")
    np.testing.assert_array_equal(read(path, PCM, hop=3), [CODES[:4], CODES[3:7], CODES[6:]])
    assert read(path, TensorSpec("x", "int16", (1, 10, 1))).shape == (1, 10, 1)


def test_a_quantized_input_of_8_bits_gets_real_values(tmp_path):
    spec = TensorSpec("x", "int8", (10,), 1 / 64, 0)
    np.testing.assert_array_equal(
        spec.encode(read(saved(tmp_path / "a.wav"), spec)), np.ceil(CODES / 512 - (CODES < 0) / 2)
    )


def test_channels_go_to_the_axis_of_their_size(tmp_path):
    stereo = CODES.reshape(5, 2)
    path = saved(tmp_path / "a.wav", stereo)
    np.testing.assert_array_equal(read(path, TensorSpec("x", "int16", (1, 5, 2))), [stereo])
    np.testing.assert_array_equal(read(path, TensorSpec("x", "int16", (1, 2, 5))), [stereo.T])
    with pytest.raises(InputError, match=r"has 2 channels, but input .* takes one. Mix them"):
        read(path, PCM)


def test_sounds_that_cannot_serve_are_named(tmp_path):
    with pytest.raises(InputError, match="shorter than one window"):
        read(saved(tmp_path / "short.wav", CODES[:3]), PCM)
    saved(tmp_path / "whole.wav", rate=8000)
    with (
        pytest.warns(UserWarning, match="different rates"),
        pytest.warns(UserWarning, match="such as .*short.wav"),
    ):
        assert len(read(tmp_path, PCM)) == 2
    (tmp_path / "text.wav").write_text("RIFF, and no more")
    with pytest.raises(InputError, match="cannot be read as a WAV file"):
        read(tmp_path / "text.wav", PCM)
