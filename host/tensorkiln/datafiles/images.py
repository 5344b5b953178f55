"""PNG and JPEG files, as the pixels that an image input takes."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tensorkiln.errors import InputError, summary
from tensorkiln.tensors import Array, TensorSpec

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_image(path: Path, data: bytes) -> Image.Image:
    """Turned as its camera says that it should be."""
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]))
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a PNG or JPEG image") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is a damaged image: {summary(error)}") from None


def pixels(path: Path, image: Image.Image, spec: TensorSpec, may_resize: bool) -> Array:
    """As int64, since they could be raw codes or real values."""
    height, width, channels, is_planar = _layout(path, spec)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8
        if channels != 1:
            raise InputError(f"{path} has 16-bit grey pixels, but input {spec} takes colours")
    else:
        image = image.convert(_MODES[channels])
    if image.size != (width, height):
        if not may_resize:
            raise InputError(
                f"{path} is {image.width}x{image.height}, but input {spec} takes {width}x{height}; "
                "--resize stretches it to that"
            )
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    array = np.asarray(image, np.int64).reshape(height, width, channels)
    return (array.transpose(2, 0, 1) if is_planar else array).reshape(spec.shape)


def _layout(path: Path, spec: TensorSpec) -> tuple[int, int, int, bool]:
    match spec.shape[1:] if len(spec.shape) == 4 and spec.shape[0] == 1 else spec.shape:
        case (height, width, channels) if channels in _MODES:
            return height, width, channels, False
        case (channels, height, width) if channels in _MODES:
            return height, width, channels, True
        case (height, width) if min(height, width) > 1:
            return height, width, 1, False
    raise InputError(f"{path} is an image, but input {spec} has not the shape of one")
