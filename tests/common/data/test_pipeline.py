"""The rules that every source shares, whichever reader lists it."""

import numpy as np
import pytest
from data_files import load_any, pictures, sizes_of, write_parquet, write_source
from hypothesis import given
from hypothesis import strategies as st
from row_files import write_csv

from fedmeadow.common.data.index import Index
from fedmeadow.common.data.listing import Listing
from fedmeadow.common.data.pipeline import make_index
from fedmeadow.common.data.reading import USUAL

SPLITS = np.array(["train"] * 12 + ["val"] * 4 + ["test"] * 6)
LABELS = np.where(SPLITS == "test", -1, np.arange(22) % 2)


def write(root, kind):
    images = pictures(22)
    rows = {split: split == SPLITS for split in ("train", "val", "test")}
    if kind == "manifest":
        return write_source(root, kind, LABELS, images, split=SPLITS)
    if kind == "table":
        cells = zip(images[:, 0, 0] / 7, LABELS, SPLITS, strict=True)
        table = [dict(zip(("x", "label", "split"), row, strict=True)) for row in cells]
        return str(write_csv(root / "rows.csv", table))
    if kind == "npz":
        arrays = {f"x_{split}": images[mask] for split, mask in rows.items()}
        np.savez(root / "a.npz", **arrays, **{f"y_{s}": LABELS[mask] for s, mask in rows.items()})
        return str(root)
    for split, mask in rows.items():
        write_parquet(root / f"{split}.parquet", images[mask], LABELS[mask])
    return f"hf:{root}" if kind == "hub" else str(root)


@pytest.mark.parametrize("kind", ["manifest", "table", "npz", "parquet", "hub"])
def test_a_test_without_labels_is_left_out_and_validation_takes_its_place(tmp_path, kind):
    federation = load_any(write(tmp_path, kind))
    assert sizes_of(federation) == (12, 0, 4)
    assert "since it has no labels" in " ".join(federation.pool.notices.texts())


def test_a_placeholder_that_is_also_trained_on_is_a_class():
    listing = Listing("signs")
    listing.add("signs", ["1", "-1", "-1"], ["train", "train", "test"])
    assert make_index(listing, USUAL).targets.as_text() == ["1", "-1", "-1"]


@given(st.lists(st.lists(st.sampled_from(["train", "test", "val"]), max_size=6), max_size=4))
def test_each_row_keeps_its_image_however_the_splits_are_mixed(batches):
    listing = Listing("mixed")
    for splits in [["train", "train"], *batches]:
        rows = range(len(listing.labels), len(listing.labels) + len(splits))
        images = [(str(row), b"") for row in rows]
        listing.add("batch", [row % 2 for row in rows], splits, images.copy)
    index = make_index(listing, USUAL)
    read = [int(origin) for origin, _ in listing.images(index.inputs)]
    assert sorted(read) == list(range(len(listing.labels)))
    assert index.targets.values.tolist() == [row % 2 for row in read]
    assert {listing.splits[row] for row in read[: index.train_count]} == {"train"}


@given(st.integers(2, 200), st.integers(2, 5))
def test_an_index_is_stored_without_loss(findings, rows):
    marks = np.random.default_rng(findings).integers(2, size=(rows, findings), dtype=np.uint8)
    marks[0] = 1
    listing = Listing("marks")
    listing.add("marks", marks.tolist())
    stored = Index.model_validate_json(make_index(listing, USUAL).model_dump_json())
    np.testing.assert_array_equal(stored.targets.values, marks, strict=True)


def test_parquet_keeps_the_classes_that_stored_runs_have(tmp_path):
    names = np.where(SPLITS == "val", "c", np.array(["a", "b"])[np.arange(22) % 2])
    by_column = write_source(tmp_path / "column", "parquet", names, split=SPLITS)
    assert load_any(by_column).pool.spec.classes == ("a", "b", "c")
    for split, cells in {"train": ["a|b", "a"], "test": ["b"], "val": ["a|c"]}.items():
        write_parquet(tmp_path / f"files/{split}.parquet", pictures(len(cells), len(split)), cells)
    by_file = load_any(str(tmp_path / "files"))
    assert (by_file.pool.spec.classes, sizes_of(by_file)) == (("a", "b"), (2, 0, 1))
    assert "The validation split is left out. No other split has c." in by_file.notes
