"""Whatever happens to the cache's files, the data reads the same."""

import bz2
import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
from data_files import load, pictures, write_idx, write_source

from fedmeadow.common.cache_folder import CACHE_VARIABLE
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.source import CachedSource


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache" / "decoded"


def read(name):
    source = CachedSource(name)
    decoded = source.decoded(2, 1)
    return source.index, decoded.digest, decoded.images.shape, decoded.images.tolist()


@pytest.mark.exhaustive
def test_any_changed_byte_cut_or_loss_rebuilds_the_cache(tmp_path, cache):
    source, rng = write_source(tmp_path, "npz", [0, 1, 1]), np.random.default_rng(0)
    expected, files = read(source), sorted(cache.glob("*/[!.]*"))
    files = [file for file in files if file.name != "source.txt"]  # which only `cache list` reads
    assert len(files) == 3
    for file in files:
        whole = file.read_bytes()
        damaged = [b"", whole[:-1], whole + b" "]
        for at, byte in enumerate(whole):
            damaged.append(whole[:at] + bytes([byte ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        for content in damaged:
            file.write_bytes(content)
            assert read(source) == expected
            assert file.read_bytes() == whole
        file.unlink()
        assert read(source) == expected


def test_another_sources_whole_files_do_not_pass(tmp_path, cache):
    read(write_source(tmp_path / "other", "npz", [1, 0, 0], 255 - pictures(3)))
    [other] = cache.iterdir()
    expected = read(source := write_source(tmp_path / "own", "npz", [0, 1, 1]))
    [own] = set(cache.iterdir()) - {other}
    for file in other.iterdir():
        (own / file.name).write_bytes(file.read_bytes())
    assert read(source) == expected


def overwrite_end(file):
    with file.open("r+b") as stream:
        stream.seek(-20, 2)
        stream.write(b"\x07" * 20)


@pytest.mark.parametrize(
    "damage",
    [overwrite_end, lambda file: file.write_bytes(b""), lambda file: shutil.rmtree(file.parent)],
)
def test_damage_during_a_run_changes_no_image(tmp_path, cache, damage):
    pool = load(write_source(tmp_path, "npz", [0, 1] * 5)).pool
    damage(*cache.glob("*/*.npy"))
    np.testing.assert_array_equal(pool.inputs(np.arange(10))[..., 0], pictures(10))


def test_a_run_is_not_mended_from_a_source_that_changed(tmp_path, cache):
    pool = load(write_source(tmp_path, "npz", [0, 1] * 5)).pool
    write_source(tmp_path, "npz", [0, 1] * 5, 255 - pictures(10))
    overwrite_end(*cache.glob("*/*.npy"))
    with pytest.raises(InputError, match="changed while in use, and so did its source"):
        pool.inputs(np.arange(10))


def test_a_damaged_download_is_unpacked_again(cache, monkeypatch):
    def unpack(url, download_root, filename, md5):
        (raw / filename).with_suffix("").write_bytes(gzip.decompress((raw / filename).read_bytes()))

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", unpack)
    (raw := cache.parent / "downloads/mnist/MNIST/raw").mkdir(parents=True)
    for file in list(write_idx(raw, pictures(3), [0, 1, 2]).iterdir()):
        for name in (file.name, file.name.replace("train", "t10k")):
            (raw / name).write_bytes(file.read_bytes())
            (raw / f"{name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    overwrite_end(raw / "train-images-idx3-ubyte")
    pixels = CachedSource("mnist").decoded(8, 1).images
    np.testing.assert_array_equal(pixels[:3, ..., 0], pictures(3))


def test_a_download_with_another_checksum_is_fetched_again(cache, monkeypatch):
    def fetch(url, root, filename, md5):
        Path(root, filename).write_bytes(bz2.compress(b"3" + b" 1:0" * 256))

    monkeypatch.setattr("torchvision.datasets.usps.download_url", fetch)
    folder = cache.parent / "downloads/usps"
    folder.mkdir(parents=True)
    (folder / "usps.bz2").write_bytes(bz2.compress(b"1" + b" 1:1" * 256))
    assert CachedSource("usps").decoded(16, 1).images.max() == 127
