import gzip
import io
import json
import struct
import unicodedata
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_class_folders
from PIL import Image

from fedmeadow.common.cache_folder import CACHE_VARIABLE
from fedmeadow.common.config.data_table import DOWNLOADS
from fedmeadow.common.data.images import decoding as images
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.source import CachedSource

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8), dtype=np.uint8)
LABELS = [2, 0, 1, 1, 0, 2]


def read(path, channels=1):
    source = CachedSource(str(path))
    return source.index, source.decoded(8, channels).images


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_parquet(path, rows, labels=LABELS, metadata=None, columns=("image", "label")):
    cells = [{"bytes": encode(Image.fromarray(PIXELS[row])), "path": None} for row in rows]
    table = pa.table([cells, [labels[row] for row in rows]], names=columns, metadata=metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def idx_bytes(array):
    array = np.asarray(array, dtype=np.uint8)
    return (
        bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + bytes(array)
    )


def test_parquet_shards_are_read_in_order_with_their_class_names(tmp_path):
    write_parquet(tmp_path / "train-00000-of-00002.parquet", [0, 1])
    write_parquet(tmp_path / "train-00001-of-00002.parquet", [2, 3])
    write_parquet(tmp_path / "test-00000-of-00001.parquet", [4, 5])
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfcat\r\ndog \r\nemu\r\n\r\n")
    index, pixels = read(tmp_path)
    assert (index.targets.names, index.targets.values.tolist(), index.train_count) == (
        ["cat", "dog", "emu"],
        LABELS,
        4,
    )
    form = CachedSource(str(tmp_path)).form
    assert (form.channels, form.native_size) == (1, 8)
    assert isinstance(pixels, np.memmap)
    np.testing.assert_array_equal(pixels[..., 0], PIXELS)


def test_parquet_as_the_hub_writes_it(tmp_path):
    stored = {"huggingface": json.dumps({"info": {"features": {"label": {"names": list("xyz")}}}})}
    write_parquet(tmp_path / "data/train-0.parquet", range(6), LABELS, stored, ("img", "label"))
    assert read(tmp_path)[0].targets.names == ["x", "y", "z"]


def test_one_parquet_file_with_text_labels(tmp_path):
    write_parquet(tmp_path / "all.parquet", range(6), ["c10", "c1", "c2", "C2 ", "c1", "c10"])
    assert read(tmp_path / "all.parquet")[0].targets.values.tolist() == LABELS


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"labels": [0, None, 1]}, "row 1: the label is missing"),
        ({"labels": [0, -1, 1]}, "label -1"),
        ({"labels": [0, 10**9, 1]}, "The limit is 10,000"),
        ({"labels": [0.5, 1.0, 1.0]}, "whole numbers"),
        ({"columns": ("image", "target")}, "no column 'label'. It has: image, target"),
    ],
)
def test_a_bad_parquet_file_is_explained(tmp_path, keywords, message):
    write_parquet(tmp_path / "train.parquet", range(3), **keywords)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_idx_folders(tmp_path, suffix, pack):
    for split, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(PIXELS[rows])))
        (tmp_path / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(LABELS[rows])))
    index, pixels = read(tmp_path)
    assert (index.targets.values.tolist(), index.train_count) == (LABELS, 4)
    np.testing.assert_array_equal(pixels[..., 0], PIXELS)


def test_an_incomplete_idx_folder_is_explained(tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx_bytes(PIXELS)[:-1])
    with pytest.raises(InputError, match="lacks train-labels"):
        read(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS))
    with pytest.raises(InputError, match="train-images-idx3-ubyte cannot be read"):
        read(tmp_path)


def test_labels_follow_class_names_where_a_folder_lacks_a_class(tmp_path):
    write_class_folders(tmp_path / "train", {"ant": 2, "bee": 1, "café": 1})
    write_class_folders(tmp_path / "Test", {unicodedata.normalize("NFD", "Café"): 1, "ant": 1})
    index, _ = read(tmp_path)
    assert index.targets.names == ["ant", "bee", "café"]
    assert (index.targets.values.tolist(), index.train_count) == ([0, 0, 1, 2, 0, 2], 4)


def test_stray_files_are_named_and_hidden_ones_ignored(tmp_path):
    write_class_folders(tmp_path, {"bus": 2, "train": 2})
    (tmp_path / "bus" / "0.png").rename(tmp_path / "bus" / "0.PNG")
    for name in ("bus/.DS_Store", "bus/._1.png", "bus/Thumbs.db", "bus/photo.heic"):
        (tmp_path / name).write_bytes(b"x")
    index, _ = read(tmp_path)
    assert (index.targets.names, index.targets.values.tolist()) == (["bus", "train"], [0, 0, 1, 1])
    assert index.notices[0].text.endswith(": bus/photo.heic.")


@pytest.mark.parametrize("length", [0, 60])
def test_a_corrupt_image_is_named(tmp_path, length):
    file = write_class_folders(tmp_path, {"a": 2, "b": 2}) / "b" / "1.png"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(InputError, match=r"b/1\.png"):
        read(tmp_path)


def test_the_cache_decodes_once_and_notices_a_changed_file(tmp_path, monkeypatch):
    write_class_folders(tmp_path, {"a": 1, "b": 1})
    _, first = read(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        np.testing.assert_array_equal(read(tmp_path)[1], first)
    Image.new("L", (8, 8), 200).save(tmp_path / "a" / "0.png")
    assert (read(tmp_path)[1][0] == 200).all()


def test_a_damaged_cache_is_rebuilt(tmp_path):
    _, pixels = read(write_class_folders(tmp_path, {"a": 1, "b": 1}))
    expected, file = np.array(pixels), pixels.filename
    del pixels
    file.write_bytes(file.read_bytes()[:-5])
    np.testing.assert_array_equal(read(tmp_path)[1], expected)


def test_every_form_of_an_image_decodes_to_the_same_pixels():
    grey = Image.fromarray(PIXELS[0])
    turned = Image.Exif()
    turned[0x0112] = 6
    forms = [encode(grey.convert(mode)) for mode in ("RGB", "RGBA", "LA", "P")]
    forms += [encode(grey, kind) for kind in ("BMP", "TIFF", "GIF")]
    forms.append(encode(Image.fromarray(PIXELS[0].astype(np.uint16) * 257)))
    forms.append(encode(grey.rotate(90), exif=turned))
    for form in forms:
        np.testing.assert_array_equal(
            images.decode_picture(("x", form), 8, 1, images.PLAIN).pixels[..., 0], PIXELS[0]
        )


def test_an_image_past_the_pixel_limit_is_refused_from_its_header():
    header = encode(Image.new("1", (9000, 9000)))[:100]
    with pytest.raises(InputError, match="huge is larger than the limit"):
        images.inspect(("huge", header))


def test_a_mistyped_source_gets_the_nearest_name(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'cifar10'"):
        read(tmp_path / "cifar-10")
    with pytest.raises(InputError, match="holds no files"):
        read(tmp_path)


def test_torchvision_reads_a_download_that_is_already_there(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", None)
    raw = tmp_path / "downloads" / "fashion-mnist" / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(PIXELS))
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS))
    index, pixels = read("fashion-mnist")
    assert (index.targets.names[1], index.targets.values.tolist()) == ("Trouser", LABELS * 2)
    np.testing.assert_array_equal(pixels[:6, ..., 0], PIXELS)


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn", "usps", "mnist"])
def test_each_download_is_read_in_torchvisions_layout(tmp_path, monkeypatch, name):
    colour = np.stack([PIXELS, PIXELS // 2, PIXELS // 3], axis=-1)
    expected = PIXELS[..., None] if name in ("usps", "mnist") else colour

    def stand_in(root, download, train=None, split=None):
        if name == "svhn":
            assert split in ("train", "test")
            return SimpleNamespace(data=colour.transpose(0, 3, 1, 2), labels=LABELS)
        assert train in (True, False)
        return SimpleNamespace(data=expected.squeeze(), targets=LABELS, classes=list("abc"))

    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(f"torchvision.datasets.{DOWNLOADS[name]}", stand_in)
    _, pixels = read(name, expected.shape[-1])
    assert CachedSource(name).form.channels == expected.shape[-1]
    np.testing.assert_array_equal(pixels[:6], expected)


def test_a_failed_download_offers_the_mend(tmp_path, monkeypatch):
    def unreachable(*args, **keywords):
        raise OSError("no route")

    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.USPS", unreachable)
    with pytest.raises(InputError, match=r"Could not download 'usps'.*no route.*copy on disk"):
        read("usps")
