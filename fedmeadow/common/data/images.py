"""Decoding one image to the pixels that a model sees."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.darkness import Tone, tone_of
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


def inspect(raw: RawImage) -> tuple[int, bool]:
    """From the header: the longer side, and whether it may have colour."""
    with _opened(raw) as image:
        return max(image.size), Image.getmodebase(image.mode) != "L"


def decode(raw: RawImage, size: int, channels: int) -> Array:
    """uint8 pixels as (size, size, channels): upright, opaque, stretched to a square."""
    return decode_with_tone(raw, size, channels)[0]


def decode_with_tone(raw: RawImage, size: int, channels: int) -> tuple[Array, Tone]:
    with _opened(raw) as opened:
        deep, negative = _is_deep(raw, opened), _is_negative(opened)
        image = _eight_bits(ImageOps.exif_transpose(opened))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        shown = ImageOps.invert(image) if negative else image
        pixels = np.asarray(shown.resize((size, size), Image.Resampling.BILINEAR))
        # Before inverting, since a negative of 12 bits is as flat, though nearly white.
        tone = tone_of(np.asarray(image), pixels, deep and not _is_zero(raw, opened))
        return pixels.reshape(size, size, channels), tone


def _is_deep(raw: RawImage, image: Image.Image) -> bool:
    """Pillow opens 16-bit colour in an 8-bit mode. Only the tiles, before loading, tell."""
    if isinstance(raw[1], np.ndarray):
        return bool(raw[1].dtype == np.uint16)
    tiles = getattr(image, "tile", ())
    return image.mode.startswith("I") or any(re.search(";16[BLN]", str(t[3])) for t in tiles)


def _is_zero(raw: RawImage, image: Image.Image) -> bool:
    """In all 16 bits, so that it is black on any scale."""
    if isinstance(raw[1], np.ndarray):
        return not raw[1].any()
    return image.mode.startswith("I") and not np.asarray(image).any()


def _is_negative(image: Image.Image) -> bool:
    """Pillow inverts a TIFF whose zero is white at 8 bits, but not at 16."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.mode.startswith("I")
        and image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    )


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit values instead of scaling them."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels have no fixed range; save it with 8 or 16 bits")
    return _from_sixteen_bits(values)


def _from_sixteen_bits(values: Array) -> Image.Image:
    return Image.fromarray(np.rint(values / 257).astype(np.uint8))


@contextmanager
def _opened(raw: RawImage) -> Iterator[Image.Image]:
    origin, content = raw
    if isinstance(content, np.ndarray):
        yield (_from_sixteen_bits if content.dtype == np.uint16 else Image.fromarray)(content)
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
