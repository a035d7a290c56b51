"""A user's own Dataset, named or handed over, and the cache's upkeep."""

import errno
import shutil

import numpy as np
import pytest
import torch
from data_files import load, pictures, sizes_of, write_source
from helpers import assert_same, quick_run, weights
from PIL import Image
from torch.utils.data import TensorDataset, random_split
from typer.testing import CliRunner

from fedmeadow.cli.main import app
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.common.cache_folder import CACHE_VARIABLE
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.proxy import check_proxy

PIXELS, LABELS = pictures(30), np.arange(30) % 3
made = None


def factory():
    return made() if callable(made) else made


def tensors():
    return TensorDataset(torch.tensor(PIXELS / 255).float()[:, None], torch.tensor(LABELS))


@pytest.fixture
def read(monkeypatch):
    def read(thing):
        monkeypatch.setitem(globals(), "made", thing)
        return load(f"dataset:{__name__}:factory", {"data.image-size": 8})

    return read


@pytest.mark.parametrize(
    "thing",
    [
        tensors,
        (PIXELS, LABELS),
        [
            {"image": Image.fromarray(p), "label": str(n)}
            for p, n in zip(PIXELS, LABELS, strict=True)
        ],
    ],
    ids=["tensors", "arrays", "dicts"],
)
def test_each_form_gives_the_same_examples(read, thing):
    pool = read(thing).pool
    np.testing.assert_array_equal(pool.inputs(np.arange(30))[..., 0], PIXELS)
    assert pool.labels.tolist() == LABELS.tolist()


def test_a_random_split_is_the_same_at_every_call_and_a_change_is_seen(read):
    def splits():
        return dict(zip(("train", "val", "test"), random_split(tensors(), [18, 4, 8]), strict=True))

    first = read(splits)
    assert (sizes_of(first), read(splits).pool.digest) == ((18, 4, 8), first.pool.digest)
    assert read((PIXELS, LABELS)).pool.digest != read((255 - PIXELS, LABELS)).pool.digest


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return np.random.default_rng().random((8, 8)), index % 2


@pytest.mark.parametrize(
    ("thing", "message"),
    [
        (Noisy(torch.zeros(4)), "other examples each time"),
        ((PIXELS / 64 - 2, LABELS), "use torchvision's Normalize"),
        ((PIXELS, np.ones((30, 4, 4))), "16 values for its label"),
        ([1, 2], r"example 0 is no \(image, label\)"),
        (lambda: 1 / 0, r"failed at .*test_own_dataset\.py:\d+: ZeroDivisionError"),
    ],
)
def test_a_dataset_that_cannot_be_used_says_why(read, thing, message):
    with pytest.raises(InputError, match=message):
        read(thing)


def test_a_site_runs_no_factory_that_the_server_names():
    plain = Experiment()
    asked = plain.changed(data=plain.data.changed(source="dataset:theirs:make"))
    site = SiteSettings.of({"name": "a", "data": "dataset:mine:make"})
    assert site.adopt(asked).data.sources == ["dataset:mine:make"]
    with pytest.raises(InputError, match=r"is code, which only data.source may name"):
        check_proxy("dataset:theirs:make")


def test_an_object_trains_like_its_file(tmp_path):
    keys = {"rounds": 1, "method": "fedavg", "seed": np.int64(1)}
    quick_run(tmp_path / "a", keys | {"data.source": tensors()})
    quick_run(tmp_path / "b", keys | {"data.source": write_source(tmp_path, "npz", LABELS, PIXELS)})
    assert_same(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_the_cache_is_listed_and_pruned(tmp_path, monkeypatch):
    def cache(*words):
        return CliRunner().invoke(app, ["cache", *words]).output

    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    for name in ("kept", "lost"):
        load(write_source(tmp_path / name, "npz", LABELS))
    shutil.rmtree(tmp_path / "lost")
    assert "lost/all.npz (gone)" in cache("list")
    cache("prune")
    assert ("kept/all.npz" in cache("list"), "lost/all.npz" in cache("list")) == (True, False)
    cache("prune", "--days", "0")
    assert "holds 0 bytes" in cache("list")
    for name in ("decoded/notes", "downloads/thesis", "downloads/mnist"):
        (tmp_path / "cache" / name).mkdir(parents=True)
    cache("prune", "--all")
    assert sorted(folder.name for folder in tmp_path.glob("cache/*/*")) == ["notes", "thesis"]


def test_a_full_disk_is_named_before_and_while_writing(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    source, usage = write_source(tmp_path, "npz", LABELS), shutil.disk_usage(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(InputError, match=r"too full.*needs 30.7 kB, and 1.0 kB are free"):
        load(source, {"data.image-size": 32})
    monkeypatch.undo()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match=r"too full.*fedmeadow cache prune"):
        load(source)
