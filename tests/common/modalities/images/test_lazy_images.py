"""Images that are read as they are needed are the same images, under the same checks."""

import numpy as np
import pytest
import torch
from data_files import load, pictures, png, write_source

from fedmeadow.common import cache_folder
from fedmeadow.common.device import CPU
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.examples import Examples, Stream

LABELS = [0, 1] * 10
LAZY = {"data.cache": False}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache_folder.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("kind", ["folders", "manifest", "parquet", "npz"])
def test_lazy_images_are_those_of_the_copy(tmp_path, cache, kind):
    source = write_source(tmp_path / "data", kind, LABELS)
    keys = {"data.image-size": 16, "data.resize": "crop", "data.crop-share": 0.75}
    lazy = load(source, keys | LAZY)
    assert not list(cache.rglob("*.npy"))
    assert bool(list(cache.rglob("*.bin"))) == (kind in ("parquet", "npz"))
    copied = load(source, keys)
    assert (lazy.pool.digest, lazy.test.tolist()) == (copied.pool.digest, copied.test.tolist())
    rows = np.random.default_rng(0).permutation(20)
    streamed, resident = (each.pool.examples(rows, CPU) for each in (lazy, copied))
    assert (streamed.resident_bytes, streamed.inputs.shape) == (0, resident.inputs.shape)
    batches = torch.arange(20).flip(0).split(3)
    for (images, labels), batch in zip(streamed.take_each(batches), batches, strict=True):
        assert torch.equal(images, resident.inputs[batch])
        assert torch.equal(labels, resident.labels[batch])


def test_a_large_copy_is_not_made_and_all_sources_count(tmp_path, cache, monkeypatch):
    def is_lazy(source, size):
        pool = load(source, {"data.image-size": size}).pool
        return [portion.stored.is_lazy for portion in pool.portions]

    monkeypatch.setattr(cache_folder, "_LARGE", 30 * 128**2)
    first = write_source(tmp_path / "a", "folders", LABELS)
    second = write_source(tmp_path / "b", "folders", LABELS, 255 - pictures(20))
    assert is_lazy(first, 128) == [False]
    assert is_lazy([first, second], 128) == [True, True]
    assert is_lazy([first, second], 120) == [False, False]  # decoding would hold up the steps


def test_a_stream_reads_ahead_of_the_batch_in_use():
    begun = []

    def begin(rows, _seeds):
        begun.append(int(rows[0]))
        return lambda: rows

    examples = Examples(Stream(None, np.arange(5), CPU, begin), torch.arange(5))
    seen = [(int(rows), len(begun)) for rows, _ in examples.take_each(torch.arange(5).split(1))]
    assert seen == [(0, 3), (1, 4), (2, 5), (3, 5), (4, 5)]


def test_a_truncated_file_is_refused_before_training(tmp_path, cache):
    source = write_source(tmp_path / "data", "folders", LABELS)
    file = min((tmp_path / "data").rglob("*.png"))
    file.write_bytes(file.read_bytes()[:70])
    with pytest.raises(InputError, match=f"{file.name} cannot be read"):
        load(source, LAZY)


def test_copies_are_found_as_ever(tmp_path, cache):
    source = write_source(tmp_path / "data", "folders", LABELS, np.tile(pictures(10), (2, 1, 1)))
    federation = load(source, LAZY)
    prints = federation.pool.pooled.hashes()
    trained = np.concatenate([client.train for client in federation.clients.values()])
    assert len(set(prints)) == 10
    assert set(prints[trained]).isdisjoint(prints[federation.test])


def test_a_file_that_changes_during_a_run_is_not_trained_on(tmp_path, cache):
    pool = load(write_source(tmp_path / "data", "folders", LABELS), LAZY).pool
    file = min((tmp_path / "data").rglob("*.png"))
    file.write_bytes(png(255 - pictures(1)[0]))
    with pytest.raises(InputError, match=f"{file.name} has changed since the run began"):
        pool.inputs(np.arange(20))


def test_damaged_originals_are_written_again(tmp_path, cache):
    source = write_source(tmp_path / "data", "parquet", LABELS)
    load(source, LAZY)
    [file] = cache.rglob("*.bin")
    file.write_bytes(file.read_bytes()[::-1])
    pool = load(source, LAZY | {"data.image-size": 8}).pool
    np.testing.assert_array_equal(pool.inputs(np.arange(20))[..., 0], pictures(20))
