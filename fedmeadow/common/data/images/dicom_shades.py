"""From a DICOM image's stored values to the shades that a viewer shows.

`stored` is always pydicom's data set. Rules 1 are those by which the models of 0.3 were trained:
they count padding as a part of the image, and know only `MONOCHROME1` as inverted.
"""

from typing import Any

import numpy as np

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.images.rendering import Rendering, scaled

_WORD = 1 << 16
_PALETTES = ("Red", "Green", "Blue")
# Writers leave these empty where they mean that there is none.
_OPTIONAL = ("RescaleSlope", "RescaleIntercept", "VOILUTFunction", "WindowCenter", "WindowWidth")


def grey_shades(values: Array, stored: Any, rendering: Rendering) -> Array:
    """Return uint8 pixels, rescaled to their units and then windowed, in which 0 is black."""
    _tidy(stored)
    inverted = stored.PhotometricInterpretation == "MONOCHROME1"
    padding = np.zeros(values.shape, bool)
    if rendering.dicom_rules > 1:
        _complete_rescaling(stored)
        # Most MONOCHROME1 files say this too, and mean the same one inversion.
        inverted = inverted or stored.get("PresentationLUTShape") == "INVERSE"
        padding = _find_padding(values, stored)

    grey = _window(_in_units(values, stored), padding, stored, rendering)
    if inverted:
        grey = 255 - grey
    return np.where(padding, np.uint8(0), grey)


def palette_colours(values: Array, stored: Any) -> Array:
    """Return the uint8 RGB pixels of an image that holds indices into a palette."""
    from pydicom.pixels import processing

    if "RedPaletteColorLookupTableData" in stored:
        descriptor = stored.RedPaletteColorLookupTableDescriptor
        channels = []
        for name in _PALETTES:
            table = _entries(stored[f"{name}PaletteColorLookupTableData"].value, descriptor, stored)
            channels.append(_look_up(values, table, descriptor[1]))
        colours = np.stack(channels, axis=-1)
    else:  # the table is stored in segments
        colours = processing.apply_color_lut(values, stored)[..., :3]
    return scaled(colours, 0, 65535 if colours.max() > 255 else 255)


def _tidy(stored: Any) -> None:
    for group in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        # The enhanced formats keep the rescaling and the window further down.
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            for item in (stored.get(group) or [{}])[0].get(name, ()):
                stored.update(item)
    for name in _OPTIONAL:
        if name in stored and stored[name].is_empty:
            del stored[name]


def _complete_rescaling(stored: Any) -> None:
    """Add the slope or the intercept that is missing, or pydicom would apply neither."""
    if "RescaleSlope" in stored or "RescaleIntercept" in stored:
        stored.RescaleSlope = stored.get("RescaleSlope", 1)
        stored.RescaleIntercept = stored.get("RescaleIntercept", 0)


def _find_padding(values: Array, stored: Any) -> Array:
    """Return which pixels only fill the image up to a rectangle, as around a CT's circle."""
    names = ("PixelPaddingValue", "PixelPaddingRangeLimit")
    given = [stored.get(name) for name in names if isinstance(stored.get(name), int)]
    if not given:
        return np.zeros(values.shape, bool)
    limits = np.array(given)
    if values.dtype.itemsize == 2:  # many writers give a signed value as an unsigned one
        limits = limits.astype(values.dtype)
    padding: Array = (limits.min() <= values) & (values <= limits.max())
    return padding


def _in_units(values: Array, stored: Any) -> Array:
    from pydicom.pixels import processing

    if stored.get("ModalityLUTSequence"):
        item = stored.ModalityLUTSequence[0]
        table = _entries(item.LUTData, item.LUTDescriptor, stored)
        return _look_up(values, table, item.LUTDescriptor[1])
    rescaled: Array = processing.apply_modality_lut(values, stored)
    return rescaled


def _window(values: Array, padding: Array, stored: Any, rendering: Rendering) -> Array:
    if not np.isfinite(values).all():
        raise ValueError("pixels that are not finite")
    if rendering.window == "image":
        return _by_own_range(values, padding)
    if rendering.window:
        return rendering.to_bytes(values)
    if stored.get("VOILUTSequence"):
        return _by_table(values, stored, rendering)
    if "WindowCenter" in stored and np.ravel(stored.get("WindowWidth", 0))[0] > 0:
        return _by_first_window(values, stored, rendering)
    if values.dtype == np.uint8 and stored.BitsStored == 8:
        return values
    return _by_own_range(values, padding)


def _by_own_range(values: Array, padding: Array) -> Array:
    inside = values[~padding]
    if not inside.size or inside.min() == inside.max():  # then its outline is all that it shows
        inside = values
    return scaled(values, float(inside.min()), float(inside.max()))


def _by_table(values: Array, stored: Any, rendering: Rendering) -> Array:
    item = stored.VOILUTSequence[0]
    _, first, bits = item.LUTDescriptor
    table = _entries(item.LUTData, item.LUTDescriptor, stored)
    # Where the file does not store the type, pydicom takes a first value of -1024 for 64512.
    if first >= _WORD // 2 and stored.get("RescaleIntercept", 0) < 0:
        first -= _WORD
    # Some tables declare 16 bits and use 12.
    white = int(table.max()) if rendering.dicom_rules > 1 else 2**bits - 1
    return scaled(_look_up(np.rint(values), table, first), 0, white)


def _by_first_window(values: Array, stored: Any, rendering: Rendering) -> Array:
    from pydicom.pixels import processing

    # The usual function takes one unit off the width, as it supposes that values are whole.
    narrow = np.ravel(stored.WindowWidth)[0] < 1
    fractional = rendering.dicom_rules > 1 and abs(stored.get("RescaleSlope", 1)) < 1
    if (narrow or fractional) and stored.get("VOILUTFunction", "LINEAR").upper() == "LINEAR":
        stored.VOILUTFunction = "LINEAR_EXACT"
    # pydicom maps the window onto a range of its choice, whose ends these two show.
    black, white = processing.apply_windowing(np.array([-1e30, 1e30]), stored)
    return scaled(processing.apply_windowing(values, stored), black, white)


def _entries(content: Any, descriptor: Any, stored: Any) -> Array:
    """Return a lookup table, whose words may hold one entry each or two of 8 bits."""
    count = descriptor[0] % _WORD or _WORD
    if isinstance(content, bytes):
        order = "<" if stored.file_meta.TransferSyntaxUID.is_little_endian else ">"
        words = np.frombuffer(content, f"{order}u2").astype("<u2")
    else:
        words = np.atleast_1d(content).astype("<u2")
    if len(words) >= count:
        table = words[:count]
        return table.astype(np.uint8) if descriptor[2] == 8 and table.max() <= 255 else table
    if len(words) == (count + 1) // 2:
        return words.view(np.uint8)[:count]
    raise ValueError("a lookup table that is shorter than its header says")


def _look_up(values: Array, table: Array, first: int) -> Array:
    """Apply a lookup table. pydicom's own index would wrap around after 255."""
    places = (values.astype(np.int64) - first).clip(0, len(table) - 1)
    found: Array = table[places]
    return found
