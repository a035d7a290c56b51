"""DICOM, 12 bits in 16, and images that are not square."""

import io
import json

import numpy as np
import pytest
import torch
from data_files import banded, load, png, write_image
from helpers import quick_run
from PIL import Image, PngImagePlugin
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage

from fedmeadow import api
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site_info import describe_site, in_words
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.images import decoding as images
from fedmeadow.common.data.images.rendering import PLAIN, Rendering
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images import augmentation
from fedmeadow.common.storage import read_header
from fedmeadow.server.sites.agreement import agree

RAMP = np.array([[0, 1000], [1100, 2000]], np.uint16)


def dicom(pixels, kind="MONOCHROME2", **fields):
    stored = Dataset()
    stored.SOPClassUID = SecondaryCaptureImageStorage
    stored.set_pixel_data(pixels, kind, 8 if pixels.dtype == np.uint8 else 12)
    stored.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    stored.update(fields)
    stored.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def shown(content, rendering=PLAIN, size=2):
    return images.decode_picture(("scan", content), size, 1, rendering).pixels.ravel().tolist()


CT = {"RescaleSlope": 1, "RescaleIntercept": -1000}
WINDOW = {"WindowCenter": [50.5, 0], "WindowWidth": [251, 9]}


@pytest.mark.parametrize(
    ("kind", "fields", "rendering", "expected"),
    [
        ("MONOCHROME2", {}, PLAIN, [0, 128, 140, 255]),
        ("MONOCHROME1", {}, PLAIN, [255, 127, 115, 0]),
        ("MONOCHROME2", CT | WINDOW, PLAIN, [0, 76, 178, 255]),
        ("MONOCHROME1", CT | WINDOW, PLAIN, [255, 179, 77, 0]),
        ("MONOCHROME2", CT | WINDOW, Rendering(window=(-155, 100)), [0, 155, 255, 255]),
    ],
)
def test_dicom_is_rescaled_windowed_and_inverted(kind, fields, rendering, expected):
    assert shown(dicom(RAMP, kind, **fields), rendering) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [(dicom(np.stack([RAMP] * 2)), "volume or film"), (dicom(RAMP)[:-3], "damaged")],
    ids=["frames", "cut"],
)
def test_other_dicom_is_refused_by_name(content, message):
    with pytest.raises(InputError, match=f"scan .*{message}"):
        shown(content)


def write_scans(root, count):
    for n in range(count):
        (folder := root / "ab"[n // 2 % 2]).mkdir(parents=True, exist_ok=True)
        pixels = banded(n // 2 % 2).astype(np.uint16) * 16
        (folder / f"IM{n:04}").write_bytes(dicom(pixels, PatientID=f"SECRET{n // 2}"))


def test_the_patient_is_the_group_and_never_leaves(tmp_path):
    write_scans(tmp_path / "train", 16)
    site = SiteSettings(name="a", data=str(tmp_path / "train"))
    info, federation = describe_site(site, Experiment())
    assert np.bincount(federation.pool.groups).tolist() == [2, 0] * 7 + [2]
    said = [info.model_dump_json(), in_words(info, federation), *federation.notes]
    write_scans(tmp_path / "test", 1)
    with pytest.raises(InputError, match="in both its training and its test") as refusal:
        load(tmp_path)
    assert "SECRET" not in "".join([*said, str(refusal.value)])


def write_deep(root, factor):
    for n in range(20):
        write_image(root / "ab"[n % 2] / f"{n}.png", banded(n % 2).astype(np.uint16) * factor)
    return root


def test_twelve_bits_train_and_the_model_keeps_the_rule(tmp_path):
    keys = {"data.source": write_deep(tmp_path / "d", 16), "method": "lda", "rounds": 0}
    summary = quick_run(tmp_path / "run", keys | {"partition.clients": 1})
    assert "0 is black and 4095 is white" in summary["notes"][0]
    model = api.load_model(tmp_path / "run", factory="helpers:mlp")
    assert model.spec.rendering.white == 4095
    assert read_header(tmp_path / "run/model.safetensors")["format"] == 4
    assert [row["label"] for row in api.predict(model, tmp_path / "d")] == [*"a" * 10, *"b" * 10]

    deeper = write_deep(tmp_path / "deeper", 256)
    for use in (api.predict, api.evaluate):
        with pytest.raises(InputError, match=r"b.*png.* has more than the 12 bits"):
            use(model, deeper)


def test_a_few_pixels_above_the_scale_turn_white_and_many_are_refused():
    twelve, pixels = Rendering(white=4095), np.full((8, 8), 2048, np.uint16)
    pixels[0, :3] = 65535
    assert set(images.decode_picture(("x", pixels), 8, 1, twelve).pixels.ravel()) == {128, 255}
    pixels[:4] = 65535
    with pytest.raises(InputError, match="50% of its pixels would turn white"):
        images.decode_picture(("x", pixels), 8, 1, twelve)


def test_sites_agree_on_one_scale_or_are_told_how(tmp_path):
    infos = {}
    for name, factor in (("twelve", 16), ("fourteen", 64), ("sixteen", 257)):
        site = SiteSettings(name=name, data=str(write_deep(tmp_path / name, factor)))
        infos[name] = describe_site(site, Experiment())[0]
    with pytest.raises(InputError, match=r'twelve use 12 bits.*data.window = "image"'):
        agree(infos, Experiment())
    del infos["sixteen"]
    assert agree(infos, Experiment()).model.rendering.white == 16383


def test_a_site_reads_only_the_columns_that_it_names_itself():
    plain = Experiment()
    asked = plain.changed(data=plain.data.changed(label_column="name", rename={"mel": "sick"}))
    site = {"name": "a", "data": "digits"}
    with pytest.raises(InputError, match=r"--set data.label-column=COLUMN"):
        SiteSettings.of(site).adopt(asked)
    own = json.dumps({"data.label-column": "dx", "data.rename.MM": "mel"})
    data = SiteSettings.of(site | {"reading": own}).adopt(asked).data
    assert (data.label_column, data.rename) == ("dx", {"mel": "sick", "MM": "sick"})
    with pytest.raises(InputError, match=r"data.image-size cannot be set here"):
        SiteSettings.of(site | {"reading": '{"data.image-size": 9}'})


def test_a_big_endian_npz_of_twelve_bits(tmp_path):
    pixels = np.stack([np.roll(np.eye(8), n) * 4095 for n in range(6)])
    np.savez(tmp_path / "a.npz", x=pixels.astype(">u2"), y=[0, 1] * 3)
    pool = load(tmp_path / "a.npz", {"data.image-size": 8}).pool
    np.testing.assert_array_equal(pool.inputs(np.arange(6))[..., 0], pixels / 4095 * 255)


def test_padding_and_cropping_keep_the_aspect_ratio():
    wide = png(np.array([[10, 20, 30, 40]] * 2, np.uint8))
    assert shown(wide, Rendering(resize="pad"), 4) == [0] * 4 + [10, 20, 30, 40] * 2 + [0] * 4
    assert shown(wide, Rendering(resize="crop")) == [20, 30] * 2


def test_odd_metadata_spoils_no_image():
    def saved(pixels, **options):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", **options)
        return file.getvalue()

    (text := PngImagePlugin.PngInfo()).add_text("history", "x" * 2_000_000, zip=True)
    assert shown(saved(np.uint8([[1, 2], [3, 4]]), pnginfo=text)) == [1, 2, 3, 4]
    assert shown(saved(RAMP, transparency=1000)) == [0, 255, 4, 8]
    # Orientation 3, and a resolution that is stored as text.
    tags = b"\x12\x01\3\0\1\0\0\0\3\0\0\0" + b"\x1a\x01\2\0\3\0\0\0" + b"72\0\0"
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + b"\0\0\0\0"
    assert shown(saved(np.uint8([[1, 2], [3, 4]]), exif=exif)) == [4, 3, 2, 1]


def test_turns_give_all_eight_views_and_colours_differ_by_image():
    image = torch.arange(100, 148, dtype=torch.uint8).view(4, 4, 3)
    batch, generator = image.expand(200, 4, 4, 3), torch.Generator().manual_seed(0)
    turned, tinted = (
        augmentation.augment(policy, batch, augmentation.draw(policy, 200, generator))
        for policy in ("turn", "colour")
    )
    views = {one.rot90(k).numpy().tobytes() for one in (image, image.flip(0)) for k in range(4)}
    assert {one.numpy().tobytes() for one in turned} == views
    assert len(tinted.unique(dim=0)) > 190
    assert 0 < (tinted.float() - batch).abs().max() < 60
