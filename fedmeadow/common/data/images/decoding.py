"""Decoding one image to the pixels that a model sees."""

import hashlib
import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.images import dicom
from fedmeadow.common.data.images.dark_images import Tone, tone_of
from fedmeadow.common.data.images.rendering import PLAIN, WHITES, Rendering
from fedmeadow.common.data.listing import RawImage
from fedmeadow.common.errors import InputError

SUFFIXES = {
    *(".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *dicom.SUFFIXES,
}
MOST_PIXELS = 64_000_000
LARGEST_FILE = 512 << 20
_MOST_CLIPPED = 0.05  # of an image, as hot pixels and burnt-in text may cover
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Editors store their history in a PNG's text. Pillow's limit for all of it, 64 MiB, stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 << 20)


class Form(NamedTuple):
    """What is known of an image before it is decoded."""

    size: int  # the longer side
    coloured: bool
    white: int = 0  # of the fewest bits that hold its values, if it is a 16-bit file


class Picture(NamedTuple):
    """A decoded image, with what the checks of the data need to know of it."""

    pixels: Array
    tone: Tone
    fingerprint: int  # of the whole image; 0 if it is of one shade, and so no one's copy


class Whole(NamedTuple):
    """An image at its own size: upright, opaque, and of 8 bits."""

    image: Image.Image
    values: Array  # before inverting, since a negative of 12 bits is as flat, though nearly white
    deep: bool  # whether its file has 16 bits, and is not all 0


@contextmanager
def _without_size_warning() -> Iterator[None]:
    """Our own limit is lower than Pillow's. This is not safe in threads."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        yield


def is_image(file: Path) -> bool:
    """Return whether a file's name, or for DICOM its first bytes, make it an image."""
    return file.suffix.lower() in SUFFIXES or dicom.is_dicom(file)


@_without_size_warning()
def inspect(raw: RawImage) -> Form:
    """Return an image's form, from its header. Only a 16-bit file is read whole."""
    origin, content = raw
    if isinstance(content, np.ndarray):
        deep = content.dtype == np.uint16
        return Form(max(content.shape[:2]), content.ndim == 3, _white(content) if deep else 0)
    if dicom.is_dicom(content):
        return _dicom_form(origin, content)
    with _opened(raw, PLAIN) as image:
        white = _white(np.asarray(image)) if image.mode.startswith("I") else 0
        return Form(max(image.size), Image.getmodebase(image.mode) != "L", white)


@_without_size_warning()
def decode_picture(raw: RawImage, size: int, channels: int, rendering: Rendering) -> Picture:
    """Return an image as uint8 pixels of the shape (size, size, channels), upright and opaque."""
    whole = decode_whole(raw, channels, rendering)
    pixels = np.asarray(squared(whole.image, size, rendering))
    tone = tone_of(whole.values, pixels, whole.deep)
    return Picture(pixels.reshape(size, size, channels), tone, fingerprint_of(whole.values))


def decode_whole(raw: RawImage, channels: int, rendering: Rendering) -> Whole:
    """Return an image before it is resized. Several threads may call this at once."""
    with _opened(raw, rendering) as opened:
        deep = _is_deep(raw, opened)
        negative = _is_negative(opened)
        image = _eight_bits(raw[0], _upright(opened), rendering)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        shown = ImageOps.invert(image) if negative else image
        return Whole(shown, np.asarray(image), deep and not _is_zero(raw, opened))


@_without_size_warning()
def sample(raw: RawImage, size: int) -> Array:
    """Return the grey values at a grid of points, without blending any shades."""
    with _opened(raw, PLAIN) as image:
        grey = _eight_bits(raw[0], image, PLAIN).convert("L")
        return np.asarray(grey.resize((size, size), Image.Resampling.NEAREST))


def squared(image: Image.Image, size: int, rendering: Rendering) -> Image.Image:
    """Return an image as the square that a model takes."""
    smooth = Image.Resampling[rendering.interpolation.upper()]
    if rendering.resize == "crop":
        return ImageOps.fit(image, (size, size), smooth, bleed=(1 - rendering.crop_share) / 2)
    if rendering.resize == "stretch":
        return image.resize((size, size), smooth)
    width, height = (max(round(side * size / max(image.size)), 1) for side in image.size)
    square = Image.new(image.mode, (size, size))
    square.paste(image.resize((width, height), smooth), ((size - width) // 2, (size - height) // 2))
    return square


def _dicom_form(origin: str, content: Path | bytes) -> Form:
    height, width, coloured = dicom.inspect(origin, content)
    if height * width > MOST_PIXELS:
        raise _too_large(origin)
    return Form(max(height, width), coloured)


def _upright(image: Image.Image) -> Image.Image:
    """Turn an image by its EXIF tag. Pillow's own function fails on any mistyped tag."""
    image.load()  # which turns a TIFF, and drops its tag
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def fingerprint_of(whole: Array) -> int:
    """Return a number that is equal for copies, or 0 for an image of one shade."""
    if whole.min() == whole.max():
        return 0
    return int.from_bytes(hashlib.sha256(whole.tobytes()).digest()[:7])


def _white(values: Array) -> int:
    """Return the white of the fewest bits that hold the values, or 0 if all are 0."""
    highest = values.max()
    return next((white for white in WHITES if highest <= white), WHITES[-1]) if highest else 0


def _is_deep(raw: RawImage, image: Image.Image) -> bool:
    """Return whether an image has 16 bits. For colour, only Pillow's unloaded tiles tell."""
    if isinstance(raw[1], np.ndarray):
        return bool(raw[1].dtype == np.uint16)
    tiles = getattr(image, "tile", ())
    return image.mode.startswith("I") or any(re.search(";16[BLN]", str(t[3])) for t in tiles)


def _is_zero(raw: RawImage, image: Image.Image) -> bool:
    """Return whether all 16 bits are 0, so that the image is black on any scale."""
    if isinstance(raw[1], np.ndarray):
        return not raw[1].any()
    return image.mode.startswith("I") and not np.asarray(image).any()


def _is_negative(image: Image.Image) -> bool:
    """Return whether it is a 16-bit TIFF whose zero is white, which Pillow does not invert."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.mode.startswith("I")
        and image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    )


def _eight_bits(origin: str, image: Image.Image, rendering: Rendering) -> Image.Image:
    """Scale an image to 8 bits. Pillow's own conversion would clip its values."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity")
    if not rendering.window and (image.mode == "F" or values.min() < 0 or values.max() > 65535):
        raise ValueError("its pixels have no fixed range; set data.window, or save it in 16 bits")
    pixels = _to_bytes(origin, values, rendering)
    clear = image.info.get("transparency")
    if isinstance(clear, int):
        pixels[values == clear] = 255
    return Image.fromarray(pixels)


def _to_bytes(origin: str, values: Array, rendering: Rendering) -> Array:
    """Scale values to bytes. A window may clip them, but the training images' scale may not."""
    share = 0.0 if rendering.window else (values > rendering.white).mean()
    if share > _MOST_CLIPPED:
        bits = rendering.white.bit_length()
        raise InputError(
            f"{origin} has more than the {bits} bits of the training images, so {share:.0%} of its "
            f"pixels would turn white. Scale it to {bits} bits, or train with another data.window."
        )
    return rendering.to_bytes(values)


def _too_large(origin: str) -> InputError:
    return InputError(f"{origin} is larger than the limit of {MOST_PIXELS:,} pixels.")


@contextmanager
def _opened(raw: RawImage, rendering: Rendering) -> Iterator[Image.Image]:
    """Yield an image of any source, and turn every failure to read it into an InputError."""
    origin, content = raw
    if isinstance(content, np.ndarray):
        if content.dtype == np.uint16:
            content = _to_bytes(origin, content, rendering)
        yield Image.fromarray(content)
        return
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        if (len(content) if isinstance(content, bytes) else content.stat().st_size) > LARGEST_FILE:
            raise ValueError(f"it is larger than the limit of {LARGEST_FILE >> 20} MiB")
        if dicom.is_dicom(content):
            _dicom_form(origin, content)
            yield Image.fromarray(dicom.render(origin, content, rendering))
            return
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(origin) from None
    except UnidentifiedImageError:
        raise InputError(f"{origin} is not a readable image. Replace or remove it.") from None
    except (EOFError, OSError, SyntaxError, TypeError, ValueError, struct.error) as error:
        raise InputError(f"{origin} cannot be read: {error}. Replace or remove it.") from None
