"""Images on a wrong scale are caught; sparse, blank and dark ones still work."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from data_files import FORMATS, load, notes_of, pictures, png, write_idx, write_source
from helpers import tiny_model
from PIL import Image

from fedmeadow import api
from fedmeadow.common.data.images import decoding as images
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.proxy import proxy_digest
from fedmeadow.common.models.model_file import save_model
from fedmeadow.common.notices import logged
from fedmeadow.inference.predict import predict_files

ALLOW = "FEDMEADOW_ALLOW_DARK"
PIXELS = pictures(40)
LABELS = [0, 1] * 20
TWELVE = PIXELS.astype(np.uint16) * 16


def colour_png(grey):
    """48 bits a pixel, which Pillow cannot write."""
    rows = b"".join(b"\0" + np.repeat(row, 3).astype(">u2").tobytes() for row in grey)
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c))
        for c in (*chunks, b"IEND")
    )


def negative_tiff(values):
    file = io.BytesIO()
    Image.fromarray(values).save(file, "TIFF", tiffinfo={262: 0})
    return file.getvalue()


def marked(values, white=65535):
    values = values.copy()
    values[..., 0, 0] = white
    return values


DARK = {
    "10 bits": list(TWELVE // 4),
    "12 bits beside one file of 8": [PIXELS[0], *TWELVE[1:]],
    "12 bits with a hot pixel in one": [marked(TWELVE[0]), *TWELVE[1:]],
    "12 bits with a mark in each": list(marked(TWELVE)),
    "12 bits with a grey mark in each": list(marked(TWELVE, 32767)),
    "12 bits in a tenth of the files": [*TWELVE[:4], *PIXELS[4:]],
    "12 bits in colour": list(map(colour_png, TWELVE)),
    "12 bits in colour, in a few files": [*map(colour_png, TWELVE[:4]), *PIXELS[4:]],
    "8 bits in 16-bit colour": list(map(colour_png, PIXELS)),
    "12 bits in a negative": list(map(negative_tiff, TWELVE)),
    "0 and 1": list(PIXELS // 128),
    "a third of the files": [*PIXELS[:14] // 16, *PIXELS[14:]],
    "all blank": list(PIXELS * 0),
}
# By default these are scaled by the bits that they use.
SCALED = (
    "10 bits",
    "12 bits beside one file of 8",
    "12 bits in a tenth of the files",
    "12 bits in a negative",
)
FULL = {"data.window": "full"}


@pytest.mark.parametrize("kind", DARK)
def test_nearly_black_files_are_refused_in_data_a_proxy_and_predict(tmp_path, kind):
    source, model = write_source(tmp_path, "folders", LABELS, DARK[kind]), tiny_model()
    with pytest.raises(InputError, match=rf"nearly black.*\.png.*{ALLOW}"):
        load(source, FULL if kind in SCALED else None)
    if kind in SCALED:
        assert load(source).pool.inputs(np.arange(40)).mean() == pytest.approx(127, abs=5)
    with pytest.raises(InputError, match=r"distill\.proxy: .*nearly black"):
        proxy_digest(source, model.spec)
    with pytest.raises(InputError, match=r"1/1\.png is nearly black"):
        api.predict(model, source)


@pytest.mark.parametrize("kind", FORMATS)
def test_one_dark_class_is_named_in_every_format(tmp_path, kind):
    pixels = np.concatenate([PIXELS[:36], PIXELS[36:] // 16])
    with pytest.raises(InputError, match="4 of the 4 images in the class '2'"):
        load(write_source(tmp_path, kind, LABELS[:36] + [2] * 4, pixels))


@pytest.mark.parametrize(
    ("column", "values", "part"),
    [("split", ("train", "test"), "the test split"), ("site", "ab", "the site 'b'")],
)
def test_one_dark_split_or_site_is_named(tmp_path, column, values, part):
    pixels, cells = [*PIXELS[:36], *PIXELS[36:] // 16], [values[0]] * 36 + [values[1]] * 4
    with pytest.raises(InputError, match=f"4 of the 4 images in {part}"):
        load(write_source(tmp_path, "manifest", LABELS, pixels, **{column: cells}))


@pytest.mark.parametrize(
    ("train", "test"),
    [(marked(TWELVE, 4096), TWELVE), (TWELVE * 16, PIXELS), (PIXELS, PIXELS // 128)],
)
def test_arrays_on_a_wrong_scale_are_refused(tmp_path, train, test):
    np.savez(tmp_path / "a.npz", x_train=train, y_train=LABELS, x_test=test, y_test=LABELS)
    with pytest.raises(InputError, match="nearly black"):
        load(tmp_path / "a.npz", FULL)


def test_bytes_of_0_and_1_are_black_and_white_in_an_npz_and_refused_in_idx(tmp_path):
    pool = load(write_source(tmp_path / "npz", "npz", LABELS, PIXELS // 128)).pool
    np.testing.assert_array_equal(pool.inputs(np.arange(40))[..., 0], PIXELS // 128 * 255)
    (tmp_path / "idx").mkdir()
    with pytest.raises(InputError, match="nearly black"):
        load(write_idx(tmp_path / "idx", PIXELS // 128, LABELS))


def test_a_negative_tiff_of_16_bits_is_inverted():
    stored = negative_tiff(PIXELS[0].astype(np.uint16) * 257)
    np.testing.assert_array_equal(
        images.decode_picture(("x", stored), 8, 1, images.PLAIN).pixels[..., 0], 255 - PIXELS[0]
    )


@pytest.mark.parametrize("scale", [np.uint8(255), np.uint16(65535)])
def test_sparse_images_pass_without_a_word(tmp_path, scale):
    dots = np.eye(64, dtype=np.uint8)[:40].reshape(40, 8, 8) * scale
    assert not notes_of(source := write_source(tmp_path, "folders", LABELS, dots))
    assert len(api.predict(tiny_model(), source)) == 40


@pytest.mark.parametrize(
    ("pixels", "said"),
    [
        ([PIXELS[0] * 0, *PIXELS[1:4] // 16, *PIXELS[4:]], "4 of the 40 images in "),
        (TWELVE * 4, "a quarter of full brightness"),
    ],
)
def test_a_few_dark_images_and_14_bits_are_used_and_said(tmp_path, caplog, pixels, said):
    source, model = write_source(tmp_path, "folders", LABELS, pixels), tiny_model()
    assert said in notes_of(source, FULL)
    assert said in notes_of(source, FULL)  # from the cache
    proxy_digest(source, model.spec)
    rows = api.predict(model, source)
    assert [row["path"] for row in rows] == sorted(map(str, tmp_path.glob("*/*.png")))
    assert [said in message for message in caplog.messages] == [True, True]


@pytest.mark.parametrize("kind", ["folders", "npz"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_class_of_blank_images_is_used(tmp_path, kind, scale):
    pixels = PIXELS * np.uint8(LABELS)[:, None, None] * scale
    assert "20 of the 40 images" in notes_of(write_source(tmp_path, kind, LABELS, pixels))


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_one_black_image_among_good_ones_is_classified(tmp_path, scale):
    source = write_source(tmp_path, "folders", LABELS, [PIXELS[0] * scale * 0, *PIXELS[1:] * scale])
    assert len(api.predict(tiny_model(), source)) == 40


@pytest.mark.parametrize("order", "<>")
def test_an_npz_of_16_bits_is_read_in_either_byte_order(tmp_path, order):
    stored = (PIXELS * np.uint16(257)).astype(f"{order}u2")
    pool = load(write_source(tmp_path, "npz", LABELS, stored)).pool
    np.testing.assert_array_equal(pool.inputs(np.arange(40))[..., 0], PIXELS)


def test_data_that_really_is_dark_can_be_allowed(tmp_path, monkeypatch):
    source = write_source(tmp_path, "folders", LABELS, PIXELS // 16)
    with pytest.raises(InputError, match=ALLOW):
        load(source)
    monkeypatch.setenv(ALLOW, "1")
    assert "40 of the 40 images" in notes_of(source)
    assert len(api.predict(tiny_model(), source)) == 40


@pytest.mark.parametrize("dark", [TWELVE[0], PIXELS[0] // 128])
def test_one_misread_file_gets_no_row_and_costs_no_other(tmp_path, dark):
    files, rows = [tmp_path / f"{n}.png" for n in range(9)], []
    for file, pixels in zip(files, [PIXELS[0], dark, *PIXELS[2:9]], strict=True):
        file.write_bytes(png(pixels))
    answers = predict_files(tiny_model(), files, {}, False, logged())
    with pytest.raises(InputError, match=r"1\.png is nearly black"):
        rows.extend(row["path"] for row in answers)
    assert rows == [str(file) for file in files if file.stem != "1"]


def saved(model, file):
    save_model(file, model.spec, model.arrays())
    return file


def test_adapt_refuses_dark_data(tmp_path):
    source = write_source(tmp_path / "data", "folders", LABELS, PIXELS // 128)
    with pytest.raises(InputError, match="nearly black"):
        api.adapt(saved(tiny_model("convnet"), tmp_path / "m"), source, to=tmp_path / "mine")


@pytest.mark.parametrize("offset", [[0, np.nan, 0], [0, np.inf, 0], [-np.inf] * 3])
def test_a_model_whose_outputs_are_not_finite_is_refused(tmp_path, offset):
    source, model = write_source(tmp_path / "data", "folders", LABELS), tiny_model("convnet")
    model.mask(torch.tensor([False, True, False]))
    assert {row["label"] for row in api.predict(model, source)} == {"1"}
    model.offset = torch.tensor(offset)
    with pytest.raises(InputError, match="outputs are NaN or infinite"):
        api.predict(model, source)
    with pytest.raises(InputError, match="outputs are NaN or infinite"):
        api.adapt(saved(model, tmp_path / "m"), source, to=tmp_path / "mine")


def test_sparse_spots_of_many_shades_in_16_bits_are_a_picture(tmp_path):
    spots = pictures(40, 32).astype(np.uint16) * 4
    spots[:, 3, :12] = np.linspace(20_000, 60_000, 12)
    assert len(api.predict(tiny_model(), write_source(tmp_path, "folders", LABELS, spots))) == 40


def test_a_blank_class_that_trains_is_predicted_too(tmp_path):
    pixels = np.concatenate([PIXELS[:30], PIXELS[30:] * 0])
    source = write_source(tmp_path, "folders", LABELS[:30] + [2] * 10, pixels)
    assert len(load(source).pool.labels) == len(api.predict(tiny_model(), source)) == 40
