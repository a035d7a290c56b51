"""Decoding one image to the pixels that a model sees."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.source import RawImage
from fedmeadow.common.errors import InputError

SUFFIXES = {
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
MOST_PIXELS = 64_000_000
LARGEST_FILE = 512 << 20
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


def inspect(raw: RawImage) -> tuple[int, bool, bool]:
    """From the header: the longer side, whether it may have colour, and whether over 8 bits."""
    with _opened(raw) as image:
        return max(image.size), Image.getmodebase(image.mode) != "L", image.mode.startswith("I")


def decode(raw: RawImage, size: int, channels: int) -> Array:
    """uint8 pixels as (size, size, channels): upright, opaque, stretched to a square."""
    with _opened(raw) as opened:
        image = _eight_bits(ImageOps.exif_transpose(opened))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        image = image.resize((size, size), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(size, size, channels)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit values instead of scaling them."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels have no fixed range; save it with 8 or 16 bits")
    return Image.fromarray(np.rint(values / 257).astype(np.uint8))


@contextmanager
def _opened(raw: RawImage) -> Iterator[Image.Image]:
    origin, content = raw
    if isinstance(content, np.ndarray):
        yield Image.fromarray(content)
        return
    too_large = f"{origin} is larger than the limit of {MOST_PIXELS:,} pixels."
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        if (len(content) if isinstance(content, bytes) else content.stat().st_size) > LARGEST_FILE:
            raise ValueError(f"it is larger than the limit of {LARGEST_FILE >> 20} MiB")
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(file, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        raise InputError(f"{origin} is not a readable image. Replace or remove it.") from None
    except (EOFError, OSError, SyntaxError, TypeError, ValueError, struct.error) as error:
        raise InputError(f"{origin} cannot be read: {error}. Replace or remove it.") from None
