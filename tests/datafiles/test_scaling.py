"""Scaling as it is stated, and as a model's file records it."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tensorkiln.cli.parser import make_parser, with_channels_joined
from tensorkiln.datafiles import Conversion, Inputs
from tensorkiln.errors import InputError
from tensorkiln.tensors import Preparation, TensorSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 5, 6, 3), np.uint8)
LAST, FIRST = (TensorSpec("x", "float32", shape) for shape in ((1, 5, 6, 3), (1, 3, 5, 6)))
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMALIZED = np.float32((PIXELS / 255 - MEAN) / STD)


def read(given, spec, is_data_set=False, **conversion):
    return Inputs(given, Conversion(**conversion), is_data_set).batch([spec])[0][0]


def recorded(given, spec, **conversion):
    inputs = Inputs(given, Conversion(**conversion))
    inputs.batch([spec])
    return replace(spec, preparation=inputs.feeds[0].preparation())


@pytest.fixture
def image(tmp_path):
    Image.fromarray(PIXELS[0]).save(tmp_path / "x.png")
    return tmp_path / "x.png"


def test_pixels_need_a_scaling(image):
    for given in (image, PIXELS):
        with pytest.raises(InputError, match=r"holds pixels.*--scale 1/255"):
            read(given, LAST)


def test_each_channel_has_its_own(image):
    np.testing.assert_allclose(read(image, LAST, mean=MEAN, std=STD), NORMALIZED, atol=1e-6)
    planar = read(image, FIRST, scale=1 / 255, mean=MEAN, std=STD)
    np.testing.assert_allclose(planar, NORMALIZED.transpose(0, 3, 1, 2), atol=1e-6)
    shifted = read(image, LAST, scale=[1, 2, 3], offset=[0, -1, 5])
    np.testing.assert_array_equal(shifted, PIXELS * [1, 2, 3] + [0, -1, 5])
    with pytest.raises(InputError, match="values for 2 channels"):
        read(image, LAST, scale=[1, 2])


def test_a_mean_in_unknown_units_is_refused(image):
    for given, mean in ((image, 127.5), (np.float32(PIXELS), 0.5)):
        with pytest.raises(InputError, match="say what comes before --mean"):
            read(given, LAST, mean=mean, std=mean)


def test_only_the_image_among_several_inputs_is_scaled():
    specs = [LAST, TensorSpec("age", "float32", (1, 1))]
    pixels, age = Inputs((PIXELS, np.float32([[40]])), Conversion(scale=0.5)).batch(specs)[0]
    assert (pixels.tolist(), age.item()) == ((PIXELS / 2).tolist(), 40)


@pytest.mark.parametrize("first", ["image", "bytes", "floats"])
def test_a_record_scales_raw_data_and_never_scales_twice(image, first):
    forms = {"image": image, "bytes": PIXELS, "floats": np.float32(PIXELS)}
    spec = recorded(forms[first], LAST, scale=1 / 255, mean=MEAN, std=STD)
    for given in (*forms.values(), NORMALIZED):
        np.testing.assert_allclose(read(given, spec), NORMALIZED, atol=1e-6)
    np.testing.assert_array_equal(read(image, spec, scale=1), PIXELS)


def test_a_record_of_scaled_data_says_nothing_of_pixels(image):
    with pytest.raises(InputError, match="holds pixels"):
        read(image, recorded(NORMALIZED, LAST))


def test_data_that_may_be_scaled_already_is_refused():
    spec = recorded(np.float32([[-8, 8]]), TensorSpec("x", "float32", (1, 2)), scale=0.5)
    assert read(np.float32([[-8, 7]]), spec).tolist() == [[-4, 3.5]]
    with pytest.raises(InputError, match="may or may not be scaled"):
        read(np.float32([[-1, 1]]), spec)


def test_codes_stay_codes_unless_the_record_was_made_from_their_type():
    spec, codes = TensorSpec("x", "int16", (1, 2), 0.5), np.int16([[-40, 80]])
    for source, wanted in (("float32", [[-40, 80]]), ("int16", [[-20, 40]])):
        known = replace(spec, preparation=Preparation((0.25,), (), source, (-100, 100)))
        assert read(codes, known).tolist() == wanted


def test_no_score_comes_from_data_far_outside_the_inputs_range():
    spec = replace(LAST, dtype="int8", scale=1 / 255, zero_point=-128)
    with pytest.raises(InputError, match="holds only 0 to 1"):
        read(np.float32(PIXELS), spec, is_data_set=True)


@pytest.mark.parametrize("words", ["-1,1/2,.25", "-1 1/2 .25", "[-1, 1/2, .25]"])
def test_channels_as_they_are_typed(words):
    arguments = with_channels_joined(["run", "--offset", *words.split(), "1.onnx"])
    options = make_parser().parse_args(arguments)
    assert (options.offset, options.model) == ([-1, 0.5, 0.25], "1.onnx")
