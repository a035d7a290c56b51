"""DICOM files, through pydicom. No message quotes a header, since messages may leave a site."""

import io
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.images.dicom_shades import grey_shades, palette_colours
from fedmeadow.common.data.images.rendering import Rendering, scaled
from fedmeadow.common.data.listing import RawImage
from fedmeadow.common.errors import InputError, import_extra

_ONE_AT_A_TIME = threading.RLock()  # a file is read with the whole process's logger silenced
SUFFIXES = (".dcm", ".dicom", ".ima")
_MAGIC = slice(128, 132)
_GREY = ("MONOCHROME1", "MONOCHROME2")


def is_dicom(content: Path | bytes) -> bool:
    """Return whether this is DICOM. Scanners often write no ending, or a number for one."""
    if isinstance(content, bytes):
        return content[_MAGIC] == b"DICM"
    if content.suffix.lower() in SUFFIXES:
        return True
    if content.suffix[1:2].isalpha() or content.name.upper() == "DICOMDIR" or not content.is_file():
        return False
    with content.open("rb") as file:
        return is_dicom(file.read(_MAGIC.stop))


def inspect(origin: str, content: Path | bytes) -> tuple[int, int, bool]:
    """Return the height, the width, and whether the image has colour, from its header."""
    with _opened(origin, content, pixels=False) as stored:
        _check_is_one_image(origin, stored)
        return int(stored.Rows), int(stored.Columns), stored.PhotometricInterpretation not in _GREY


def patients(images: Iterable[RawImage]) -> list[str]:
    """Return each image's patient, or else its study, or else nothing; or [] if none is DICOM."""
    names = []
    has_dicom = False
    for origin, content in images:
        name = ""
        if isinstance(content, Path | bytes) and is_dicom(content):
            has_dicom = True
            with _opened(origin, content, pixels=False) as stored:
                name = str(stored.get("PatientID") or stored.get("StudyInstanceUID") or "").strip()
        names.append(name)
    return names if has_dicom else []


def render(origin: str, content: Path | bytes, rendering: Rendering) -> Array:
    """Return uint8 pixels, as a viewer shows them."""
    with _opened(origin, content, pixels=True) as stored:
        _check_is_one_image(origin, stored)
        values = _pixel_array(origin, stored)
        if stored.PhotometricInterpretation == "PALETTE COLOR":
            return palette_colours(values, stored)
        if stored.PhotometricInterpretation in _GREY:
            return grey_shades(values, stored, rendering)
        return scaled(values, 0, 2**stored.BitsStored - 1)


def _pixel_array(origin: str, stored: Any) -> Array:
    try:
        values: Array = stored.pixel_array
    except (NotImplementedError, RuntimeError):
        if not stored.file_meta.TransferSyntaxUID.is_compressed:
            raise
        raise InputError(
            f"{origin} is compressed in a way that the installed decoders cannot read. Install "
            "pylibjpeg[all] or python-gdcm, or save it without compression."
        ) from None
    if values.shape[:2] != (stored.Rows, stored.Columns) or values.shape[2:] not in ((), (3,)):
        raise ValueError("pixels that do not fit the header")
    return values


def _check_is_one_image(origin: str, stored: Any) -> None:
    if not all(stored.get(key) for key in ("Rows", "Columns", "PhotometricInterpretation")):
        raise InputError(f"{origin} holds no DICOM image. It may be a report or a plan. Remove it.")
    if int(stored.get("NumberOfFrames") or 1) > 1:
        raise InputError(
            f"{origin} is a DICOM volume or film. Save the frames to train on as single images."
        )


@contextmanager
def _opened(origin: str, content: Path | bytes, pixels: bool) -> Iterator[Any]:
    pydicom = import_extra("pydicom", "dicom", f"{origin} is a DICOM file, and reading it")
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    logger = pydicom.config.logger
    _ONE_AT_A_TIME.acquire()
    was_disabled = pydicom.config.logger.disabled
    logger.disabled = True  # like its warnings and errors, it quotes the header's values
    try:
        with warnings.catch_warnings(action="ignore"):
            yield pydicom.dcmread(file, stop_before_pixels=not pixels)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{origin} cannot be read as DICOM: it is damaged, or lacks its file header "
            f"({type(error).__name__}). Export it again, or remove it."
        ) from None
    finally:
        logger.disabled = was_disabled
        _ONE_AT_A_TIME.release()
