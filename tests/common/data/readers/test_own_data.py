"""Manifests, site folders, arrays and Hugging Face data sets."""

import os
import shutil
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import QUICK, assert_same, federation_of, quick_run, weights, write_class_folders
from PIL import Image

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.source import CachedSource
from fedmeadow.common.models import examples
from fedmeadow.deployment.rehearsal import write_sites
from fedmeadow.strategies.experiment import make_experiment

COLUMN = {"partition.scheme": "column"}
CLEAN = "path,label,site\n" + "".join(
    f"scans/{label}/{number}.png,{label},{site}\n"
    for label in ("bénin", "cyst")
    for number, site in enumerate(["North"] * 3 + ["St Mary"] * 2)
)


@pytest.fixture
def root(tmp_path):
    write_class_folders(tmp_path / "scans", {"bénin": 20, "cyst": 20})
    return tmp_path


def manifest(root, content):
    file = root / "list.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(file)


def read(source):
    cached = CachedSource(str(source))
    index = cached.index
    return (
        index.targets.names,
        index.targets.values.tolist(),
        index.sites,
        cached.decoded(8, 1).digest,
    )


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("/", "\\").encode("cp1252"),
        "sep=;\nScans, 2026;;\n\n" + CLEAN.replace(",", ";") + ";;\n\n",
        CLEAN.replace("path,label,site", "File Name, Class ,SITE").replace(",", " , "),
        CLEAN.replace("scans", "SCANS").replace(".png", ".PNG"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace(",cyst,", ',"cyst",').replace("\n", ",\n"),
    ],
)
def test_a_manifest_as_people_save_it_reads_like_the_clean_one(root, saved):
    clean = read(manifest(root, CLEAN))
    assert clean[:2] == (["bénin", "cyst"], [0] * 5 + [1] * 5)
    assert read(manifest(root, saved)) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "'path' and 'label'"),
        (CLEAN + "scans/gone.png,cyst,North\n", "line 12: there is no file 'scans/gone.png'"),
        (CLEAN + "scans/cyst/9.png,,North\n", "line 12: '' is no label"),
        (CLEAN + "scans/cyst/9.png,#N/A,North\n", "line 12: '#N/A' is no label"),
        (CLEAN + "scans/cyst/9.png,#REF!,North\n", "line 12: '#REF!' is no label"),
        (CLEAN + "scans/cyst/9.png,cyst,1.23E+11\n", "line 12: .* may have been rounded"),
        (CLEAN + "scans/cyst/9.png,cyst,North, East\n", "line 12: more cells"),
        (CLEAN + "scans/cyst/0.png,cyst,North\n", "on line 7 already"),
        (CLEAN + "list.csv,cyst,North\n", r"line 12\) is not a readable image"),
        ('path,label,note\nscans/cyst/0.png,a,"see\nscans/cyst/1.png,b,\n', "line 2: .* quote"),
        ("path,label,label\n", "two columns"),
        ("path,label,split\nscans/cyst/0.png,a,trian\n", "Did you mean 'train'"),
        (
            "path,label,split,group\nscans/cyst/0.png,a,train,p1\nscans/cyst/1.png,b,test,P1\n",
            "group 'P1' in both",
        ),
    ],
)
def test_a_bad_manifest_is_refused_by_line(root, content, message):
    with pytest.raises(InputError, match=message):
        read(manifest(root, content))


def test_numbers_that_a_spreadsheet_reformatted_are_the_same_names(root):
    rows = "path;label;site\nscans/cyst/0.png;1;1000\nscans/cyst/1.png;1,0;1.000\n"
    assert read(manifest(root, rows))[:3] == (["1"], [0, 0], ["1000", "1000"])


def test_the_cache_notices_an_image_that_a_manifest_names(root):
    before = read(source := manifest(root, CLEAN))
    Image.new("L", (9, 9), 200).save(root / "scans" / "cyst" / "0.png")
    assert read(source) != before


def test_sites_become_clients_and_no_group_straddles(root):
    rows = [
        f"scans/{label}/{n}.png,{label},{['a/b', 'A  c', 'a c'][n // 7]},p{n // 2}\n"
        for label in ("bénin", "cyst")
        for n in range(20)
    ]
    source = manifest(root, "path,label,site,patient\n" + "".join(rows))
    changes = COLUMN | {"data.source": source, "data.validation": 0.3, "method": "prior"}
    holdings = federation_of(changes).clients
    patients = np.tile(np.arange(20) // 2, 2)
    assert {k: len(h.train) + len(h.validation) + len(h.test) for k, h in holdings.items()} == {
        "a c": 26,
        "a/b": 14,
    }
    tested = {p for held in holdings.values() for p in patients[held.test]}
    for held in holdings.values():
        train, validation = set(patients[held.train]), set(patients[held.validation])
        assert all((tested, train, validation))
        assert not train & validation
        assert not (train | validation) & tested
    quick_run(root / "run", changes)
    assert api.load_model(root / "run", client="a/b", factory="helpers:mlp").offset is not None


def test_site_folders_train_like_the_clients_that_they_were_written_from(tmp_path):
    write_sites(make_experiment(read_tables(None, QUICK)), tmp_path)
    quick_run(tmp_path / "dealt")
    summary = quick_run(tmp_path / "sites-run", COLUMN | {"data.source": tmp_path / "sites"})
    assert [client["name"] for client in summary["clients"]] == [f"client-{n}" for n in range(4)]
    assert_same(weights(tmp_path / "sites-run"), weights(tmp_path / "dealt"))


def test_site_folders_are_never_taken_for_classes(tmp_path):
    write_class_folders(tmp_path / "north", {"cat": 5, "dog": 5})
    write_class_folders(tmp_path / "south" / "train", {"Dog": 4, "cat": 3}, size=9)
    write_class_folders(tmp_path / "south" / "test", {"dog": 2})
    shutil.copytree(tmp_path / "north", tmp_path / "west")
    Image.new("L", (8, 8)).save(tmp_path / "north" / "logo.png")
    with pytest.raises(InputError, match=r"look like sites.*column"):
        federation_of({"data.source": tmp_path})
    holdings = federation_of(COLUMN | {"data.source": tmp_path}).clients
    sizes = {name: (len(held.train), len(held.test)) for name, held in holdings.items()}
    assert sizes == {"north": (8, 2), "south": (7, 2), "west": (8, 2)}
    with pytest.raises(InputError, match="finds no sites"):
        federation_of(COLUMN)
    shutil.copytree(tmp_path / "north", tmp_path / "Test_set")
    with pytest.raises(InputError, match="Test_set is a split, not a site"):
        federation_of(COLUMN | {"data.source": tmp_path})


def test_a_folder_with_a_manifest_is_read_by_it(root):
    assert read(manifest(root, CLEAN)) == read(root)


def test_twelve_bits_in_sixteen_are_not_read_as_black(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(tmp_path / "a" / "0.png")
    with pytest.raises(InputError, match="12 bits"):
        read(tmp_path)


def test_a_name_that_is_not_utf8_is_named(root):
    (root / "scans" / os.fsdecode(b"r\xe9sum\xe9.txt")).touch()
    assert read(root / "scans")[0] == ["bénin", "cyst"]
    (root / "scans" / "cyst").rename(root / "scans" / os.fsdecode(b"ky\xe9"))
    with pytest.raises(InputError, match=r"ky.* is not UTF-8"):
        read(root / "scans")


PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 1, 0, 1, 0])


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"images": PIXELS.transpose(0, 3, 1, 2) / 255, "labels": LABELS.astype(str)},
        {"X": PIXELS.astype(np.uint16) * 257, "y": LABELS.astype(float)},
        {"x_train": PIXELS[:4], "y_train": LABELS[:4], "x_test": PIXELS[4:], "y_test": LABELS[4:]},
        {"train_images": PIXELS.astype(int), "train_labels": LABELS[:, None]},
    ],
)
def test_npz(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    source = CachedSource(str(tmp_path / "a.npz"))
    assert (source.index.targets.values.tolist(), source.index.has_test) == (
        list(LABELS),
        "x_test" in arrays,
    )
    np.testing.assert_array_equal(source.decoded(8, 3).images, PIXELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS, "y": LABELS.astype(object)}, "pickled"),
        ({"x": PIXELS / 64 - 2, "y": LABELS}, "pixels run from -2"),
        ({"x": PIXELS.reshape(6, -1), "y": LABELS}, "shape"),
        ({"x": PIXELS, "y": np.ones((6, 2, 2))}, "one label an image"),
        ({"x": PIXELS, "y": LABELS[:5]}, "6 images but 5 labels"),
        ({"x": PIXELS, "y": LABELS, "site": LABELS[:5]}, "sites for only some"),
        ({"x": np.zeros((6, 8, 8, 4), np.uint8), "y": LABELS}, "1 or 3 channels"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS / 255, "y_test": LABELS}, "all of them"),
        ({"pictures": PIXELS}, "It has: pictures"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.npz")


def test_parquet_may_name_sites(root):
    files = sorted((root / "scans").rglob("*.png"))
    columns = {"image": [f.read_bytes() for f in files], "label": [f.parent.name for f in files]}
    pq.write_table(pa.table(columns | {"Site": [7, 8] * 20}), root / "all.parquet")
    assert list(federation_of(COLUMN | {"data.source": root / "all.parquet"}).clients) == [
        "7",
        "8",
    ]


def test_a_hugging_face_data_set_reads_like_its_folders(root):
    assert read(f"hf:{root / 'scans'}") == read(root / "scans")


def test_a_partitioner_of_flower_datasets_deals_the_clients():
    flower = {"partition.scheme": "flower", "partition.clients": 5}
    call = "PathologicalPartitioner(num_classes_per_partition=2)"
    federation = federation_of(flower | {"partition.partitioner": call})
    hands = [holding.train for holding in federation.clients.values()]
    assert [len(set(federation.pool.labels[hand])) for hand in hands] == [2] * 5
    assert len(set(np.concatenate(hands))) == sum(map(len, hands))
    for bad, message in [("IidPartitionr", "IidPartitioner"), ("A(b=open('x'))", "keyword=value")]:
        with pytest.raises(InputError, match=message):
            federation_of(flower | {"partition.partitioner": bad})


@pytest.mark.parametrize("method", ["fedloge+ccvr", "creff", "heterofl+lda"])
@pytest.mark.sampled
def test_streamed_data_gives_the_same_model(tmp_path, monkeypatch, method):
    changes = {"method": method, "rounds": 1, "model.name": "convnet", "data.augment": "crop-flip"}
    held = quick_run(tmp_path / "held", changes)
    reads, load = [], examples.Stream._on_device
    monkeypatch.setattr(examples, "RESIDENT_BYTES", 100)
    monkeypatch.setattr(examples.Stream, "_on_device", lambda *a: reads.append(a) or load(*a))
    assert quick_run(tmp_path / "streamed", changes) == held
    assert len(reads) > 20
    assert_same(weights(tmp_path / "streamed"), weights(tmp_path / "held"))
