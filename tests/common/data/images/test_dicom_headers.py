"""DICOM's lookup tables, and the headers that change what an image shows."""

import io

import numpy as np
import pytest
from helpers import quick_run
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, SecondaryCaptureImageStorage

from fedmeadow.common.data.images import dicom
from fedmeadow.common.data.images.rendering import PLAIN, Rendering
from fedmeadow.common.errors import InputError

RAMP = [0, 1000, 2000, 4095]
RAMP_SHOWN = [0, 62, 125, 255]


def scan(values, kind="MONOCHROME2", syntax=ExplicitVRLittleEndian, **fields):
    pixels = np.atleast_2d(values)
    stored = Dataset()
    stored.SOPClassUID = SecondaryCaptureImageStorage
    stored.set_pixel_data(pixels.astype(np.int16 if pixels.min() < 0 else np.uint16), kind, 16)
    stored.file_meta.TransferSyntaxUID = syntax
    for name, value in fields.items():
        if name.startswith("PixelPadding"):
            stored.add_new(name, "SS" if value < 0 else "US", value)
        else:
            setattr(stored, name, value)
    file = io.BytesIO()
    stored.save_as(file, enforce_file_format=True)
    return file.getvalue()


def table(entries, bits, first=0, form="words"):
    """Return a sequence of one table, which is stored as words, numbers, or two entries a word."""
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 65536, first, bits])
    if form == "numbers":
        item.add_new("LUTData", "US", entries.tolist())
    else:
        item.add_new("LUTData", "OW", entries.astype("u1" if form == "packed" else "<u2").tobytes())
    return [item]


def shown(content, rendering=PLAIN):
    return dicom.render("scan", content, rendering).ravel().tolist()


@pytest.mark.parametrize("form", ["words", "numbers", "packed"])
def test_a_long_table_of_8_bits(form):
    lookup = table(np.arange(4096) // 16, bits=8, form=form)
    assert shown(scan(RAMP, VOILUTSequence=lookup)) == RAMP_SHOWN
    assert shown(scan(RAMP, ModalityLUTSequence=lookup)) == RAMP_SHOWN


@pytest.mark.parametrize("seed", range(8))
def test_any_table_gives_each_pixel_its_entry(seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([2, 255, 257, 1024, 65536])
    bits = (8, 12, 16)[seed % 3]
    entries = rng.integers(2**bits, size=count)
    first = int(rng.integers(-500, 500))
    values = rng.integers(-1000, 2000, size=50)
    found = [entries[min(max(value - first, 0), count - 1)] for value in values]
    expected = [255 * entry / entries.max() for entry in found]
    content = scan(values, VOILUTSequence=table(entries, bits, first))
    assert shown(content) == pytest.approx(expected, abs=0.51)


def test_a_table_that_declares_16_bits_and_uses_12():
    assert shown(scan(RAMP, VOILUTSequence=table(np.arange(4096), bits=16))) == RAMP_SHOWN


def test_a_table_may_start_below_zero_in_a_file_without_types():
    fields = {"RescaleSlope": 1, "RescaleIntercept": -1024, "syntax": ImplicitVRLittleEndian}
    lookup = table(np.arange(4096), bits=12, first=-1024)
    assert shown(scan(RAMP, VOILUTSequence=lookup, **fields)) == RAMP_SHOWN


def test_a_table_that_is_cut_short_is_refused():
    lookup = table(np.arange(4096), bits=12)
    lookup[0].LUTData = lookup[0].LUTData[:-20]
    with pytest.raises(InputError, match="scan cannot be read as DICOM"):
        shown(scan(RAMP, VOILUTSequence=lookup))


def test_a_long_palette_of_8_bits():
    ramp = (np.arange(4096) // 16).astype(np.uint8)
    fields = {}
    for name, entries in (("Red", ramp), ("Green", 255 - ramp), ("Blue", 0 * ramp)):
        fields[f"{name}PaletteColorLookupTableDescriptor"] = [4096, 0, 8]
        fields[f"{name}PaletteColorLookupTableData"] = entries.tobytes()
    expected = [channel for red in RAMP_SHOWN for channel in (red, 255 - red, 0)]
    assert shown(scan(RAMP, "PALETTE COLOR", **fields)) == expected


@pytest.mark.parametrize("rendering", [PLAIN, Rendering(window="image")], ids=["auto", "image"])
@pytest.mark.parametrize(
    ("padding", "fields"),
    [
        (65535, {"PixelPaddingValue": 65535}),
        (-2000, {"PixelPaddingValue": -2000}),
        (-2000, {"PixelPaddingValue": 63536}),
        (-1500, {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -1000}),
        (-2000, {"PixelPaddingValue": -2000, "RescaleSlope": 2, "RescaleIntercept": -1024}),
    ],
)
def test_padding_is_black_and_no_part_of_the_range(padding, fields, rendering):
    assert shown(scan([padding, 0, 400, 1000], **fields), rendering) == [0, 0, 102, 255]


def test_padding_is_black_in_an_inverted_image_too():
    content = scan([-2000, 0, 400, 1000], "MONOCHROME1", PixelPaddingValue=-2000)
    assert shown(content) == [0, 255, 153, 0]


@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
def test_an_inverse_presentation_inverts_once(kind):
    assert shown(scan(RAMP, kind, PresentationLUTShape="INVERSE")) == [255, 193, 130, 0]


@pytest.mark.parametrize(
    "fields",
    [
        {"RescaleSlope": "", "RescaleIntercept": ""},
        {"RescaleSlope": "", "RescaleIntercept": -1000, "WindowCenter": 1048, "WindowWidth": 4096},
        {"VOILUTFunction": "", "WindowCenter": 2048, "WindowWidth": 4096},
        {"WindowCenter": "", "WindowWidth": ""},
    ],
)
def test_an_empty_header_is_an_absent_one(fields):
    assert shown(scan(RAMP, **fields)) == RAMP_SHOWN


@pytest.mark.parametrize("width", [0.8, 1.0, 2.0])
def test_a_narrow_window_after_a_small_slope(width):
    rescaling = {"RescaleSlope": width / 1000, "RescaleIntercept": 0}
    content = scan([0, 200, 600, 1000], WindowCenter=width / 2, WindowWidth=width, **rescaling)
    assert shown(content) == [0, 51, 153, 255]


def test_classes_that_differ_in_brightness_are_learnt_through_a_table_of_8_bits(tmp_path):
    rng = np.random.default_rng(0)
    lookup = table(np.arange(1024) // 4, bits=8)
    for number in range(100):
        folder = tmp_path / "scans" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(8, 8)) + 512 * (number % 2)
        (folder / f"{number}.dcm").write_bytes(scan(pixels, VOILUTSequence=lookup))
    changes = {"data.source": tmp_path / "scans", "method": "lda", "rounds": 0}
    summary = quick_run(tmp_path / "run", changes | {"partition.clients": 1})
    assert summary["accuracy"] == 1
