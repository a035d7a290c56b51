"""Data sets in the shapes in which they are published: read rightly, or refused by name."""

import json
import shutil

import numpy as np
import pytest
from data_files import (
    banded,
    kinds_of,
    load,
    notes_of,
    pictures,
    sizes_of,
    write_idx,
    write_image,
    write_parquet,
    write_rows,
    write_source,
)
from helpers import QUICK, quick_run

from fedmeadow.common.errors import InputError

NAMES = ("ash", "elm", "oak")
RIGHT = set(enumerate(NAMES))


def check(source, sizes, changes=None, right=RIGHT):
    federation = load(source, changes)
    assert sizes_of(federation) == sizes
    assert kinds_of(federation, np.arange(len(federation.pool.labels))) == right
    return "\n".join(federation.notes)


def class_folders(root, count):
    for number in range(count):
        write_image(root / NAMES[number % 3] / f"{number}.png", number % 3)


@pytest.fixture
def halves(tmp_path):
    """As HAM10000: two folders that are no classes, ids without an ending, and lesions."""
    rows = [("lesion_id", "image_id", "dx", "age")]
    for n in range(60):
        write_image(tmp_path / f"set/images_part_{1 + n // 30}/I_{n:03}.png", n // 2 % 3)
        rows.append((f"L_{n // 2}", f"I_{n:03}", NAMES[n // 2 % 3], 50.0))
    write_rows(tmp_path / "set/metadata.csv", rows)
    return tmp_path / "set"


def test_halves_of_a_download_train_from_their_table_with_two_keys(halves, tmp_path):
    with pytest.raises(InputError, match=r"metadata\.csv, by 'image_id'.*label-column.* dx"):
        load(halves)
    keys = {"data.source": halves, "data.label-column": "dx"}
    with pytest.raises(InputError, match=r'data.group-column = "lesion_id"'):
        load(halves, keys)
    keys["data.group-column"] = "lesion_id"
    for source in (halves, halves / "metadata.csv"):
        check(source, (48, 0, 12), keys | {"data.source": source})
    own = load(halves, keys).clients["client-0"]
    assert not set(own.train // 2) & set(own.test // 2)
    rest = {"data.rename": {"elm": "sick", "*": "well"}, "method": "lda", "rounds": 1}
    summary = quick_run(tmp_path / "run", keys | rest)
    assert [one["name"] for one in summary["classes"]] == ["sick", "well"]
    assert "the column 'dx' of metadata.csv" in summary["notes"][0]
    assert summary["account"]["facts"]["Groups"] == "24 training, 6 test; no split divides one"
    assert quick_run(tmp_path / "run", keys | rest, resume=True) == summary


def test_a_group_that_no_split_divides_is_still_kept_for_the_intervals_sake(halves):
    def write(splits):
        rows = [(f"L_{n // 2}", f"I_{n:03}", NAMES[n // 2 % 3], splits[n // 30]) for n in range(60)]
        write_rows(halves / "metadata.csv", [("lesion_id", "image_id", "label", "split"), *rows])

    write(("train", "test"))
    assert load(halves).pool.is_grouped
    write(("test", "test"))
    with pytest.raises(InputError, match=r'too narrow. Set data.group-column = "lesion_id"'):
        load(halves)


def test_each_doubt_has_a_key_that_settles_it(halves):
    parts = ("images_part_1", "images_part_2")
    for keys in ({"data.label-column": "none"}, {"data.classes": list(parts)}):
        assert load(halves, keys | {"data.group-column": "none"}).pool.spec.classes == parts
    for lenient in ({"data.strict": False}, {"format": 1}):
        assert "a table says otherwise" in notes_of(halves, lenient)
    (halves / "metadata.csv").unlink()
    with pytest.raises(InputError, match="read like parts of a download"):
        load(halves)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.label-column": "diagnosis"}, "no column 'diagnosis'. It has: lesion_id"),
        ({"data.group-column": "patient"}, "no table of these images has a column 'patient'"),
        ({"data.rename": {"eml": "sick", "*": "well"}}, "no class 'eml'. Did you mean 'elm'"),
    ],
)
def test_a_mistyped_key_is_refused(halves, keys, message):
    with pytest.raises(InputError, match=message):
        load(halves, {"data.label-column": "dx", "data.group-column": "none"} | keys)


def test_an_id_may_fit_two_copies_but_not_two_images(halves):
    keys = {"data.label-column": "dx", "data.group-column": "lesion_id"}
    shutil.copytree(halves / "images_part_1", halves / "again")
    check(halves, (48, 0, 12), keys)
    write_image(halves / "again/I_000.png", 1)
    with pytest.raises(InputError, match=r"line 2: 'I_000' may be .*again.* or "):
        load(halves, keys)


def test_a_list_labels_a_flat_split_and_an_unlabelled_test_is_left_out(tmp_path):
    for n in range(12):
        write_image(tmp_path / f"train/{NAMES[n % 3]}/images/{n}.png", n % 3)
        write_image(tmp_path / f"val/images/val_{n}.png", n % 3)
        write_image(tmp_path / f"test/images/test_{n}.png", n % 3)
    rows = [(f"val_{n}.png", NAMES[n % 3], 0, 0, 7, 7) for n in range(12)]
    write_rows(tmp_path / "val/val_annotations.txt", rows, "\t")
    assert f"12 images have no labels: {tmp_path / 'test'}" in check(tmp_path, (12, 0, 12))


def test_an_experiment_of_format_1_still_holds_out_its_fifth_beside_a_flat_test(tmp_path):
    class_folders(tmp_path / "train", 15)
    class_folders(tmp_path / "valid", 6)
    write_image(tmp_path / "test/0.png", 0)
    check(tmp_path, (15, 0, 6))
    check(tmp_path, (12, 0, 3), {"format": 1})


@pytest.mark.parametrize("form", ["csv", "jsonl", "csv in each", "jsonl in each"])
def test_metadata_files_at_the_top_or_in_each_split(tmp_path, form):
    tables = {}
    for split, count in (("train", 12), ("test", 6)):
        folder = tmp_path / split if "each" in form else tmp_path
        for n in range(count):
            write_image(file := tmp_path / split / f"{n}.png", n % 3)
            row = {"file_name": str(file.relative_to(folder)), "label": NAMES[n % 3]}
            tables.setdefault(folder, []).append(row)
    for folder, rows in tables.items():
        if "csv" in form:
            write_rows(folder / "metadata.csv", [rows[0], *(row.values() for row in rows)])
        else:
            write_rows(folder / "metadata.jsonl", [[json.dumps(row)] for row in rows])
    check(tmp_path, (12, 0, 6))
    check(tmp_path, (15, 0, 3), {"data.split-column": "none"})


@pytest.mark.parametrize(
    "mask", ["{0} ({1})_mask.png", "{0} ({1})_mask_1.png", "../masks/{0} ({1}).png"]
)
def test_masks_are_left_out(tmp_path, mask):
    for n in range(15):
        name, folder = NAMES[n % 3], tmp_path / NAMES[n % 3] / "images"
        write_image(folder / f"{name} ({n}).png", n % 3)
        write_image(folder / mask.format(name, n), np.tri(8, k=n % 3, dtype=bool))
    assert "as masks of other images: 15 files" in check(tmp_path, (12, 0, 3))


def test_photographs_of_masks_stay(tmp_path):
    for n in range(10):
        write_image(tmp_path / ("mask", "bare")[n % 2] / f"{n // 2}.png", n % 2)
    check(tmp_path, (8, 0, 2), right={(0, "mask"), (1, "bare")})


def test_the_folder_above_names_the_one_that_loads(tmp_path):
    for split, count in (("train", 9), ("valid", 6), ("test", 3)):
        class_folders(tmp_path / "inner" / split, count)
    write_rows(tmp_path / "__MACOSX/inner/._0.png", [["clutter"]])
    with pytest.raises(InputError, match=f"Set data.source to {tmp_path / 'inner'}"):
        load(tmp_path)
    check(tmp_path / "inner", (9, 6, 3))


@pytest.mark.parametrize("path", ["seg_{0}/seg_{0}/{1}", "{1}/{0}", "{0}ing/images/{1}"])
def test_splits_under_other_names_or_inside_the_classes(tmp_path, path):
    for n in range(12):
        folder = path.format("test" if n < 3 else "train", NAMES[n % 3])
        write_image(tmp_path / folder / f"{n}.png", n % 3)
    check(tmp_path, (9, 0, 3))


def test_a_split_among_the_classes_is_refused(tmp_path):
    class_folders(tmp_path, 9)
    write_image(tmp_path / "test/0.png", 0)
    with pytest.raises(InputError, match="the folders test read like splits"):
        load(tmp_path)


def test_a_competitions_example_answer_is_no_test_set(tmp_path):
    for n in range(15):
        write_image(tmp_path / f"train_images/{n:04}.png", n % 3)
        write_image(tmp_path / f"test_images/{n:04}.png", n % 3)
    rows = [("id_code", "grade"), *((n, NAMES[n % 3]) for n in range(15))]  # zeros lost in Excel
    write_rows(tmp_path / "train.csv", rows)
    write_rows(tmp_path / "sample_submission.csv", [rows[0], *((n, "ash") for n in range(15))])
    with pytest.raises(InputError, match=r"train\.csv.*data.label-column to one of: grade"):
        load(tmp_path)
    assert "test_images/0000.png" in check(tmp_path, (12, 0, 3), {"data.label-column": "grade"})


def test_a_column_for_each_class_and_groups_from_a_second_table(tmp_path):
    for n in range(30):
        write_image(tmp_path / f"Input/I{n}.png", n % 3)
    truth = [("image", *NAMES), *((f"I{n}", *np.eye(3)[n % 3]) for n in range(30))]
    write_rows(tmp_path / "Truth.csv", truth)
    lesions = ((f"I{n}", n % 15 if n % 15 else "") for n in range(30))
    write_rows(tmp_path / "Metadata.csv", [("image", "lesion"), *lesions])
    with pytest.raises(InputError, match=r"'lesion' of .*Metadata\.csv looks like a group"):
        load(tmp_path)
    federation = load(tmp_path, {"data.group-column": "lesion"})
    assert len(set(federation.pool.groups)) == 14 + 2
    assert kinds_of(federation, np.arange(30)) == RIGHT
    write_rows(tmp_path / "Truth.csv", [*truth[:-1], ("I29", 1, 1, 0)])
    assert load(tmp_path, {"data.group-column": "lesion"}).pool.spec.task == "multi-label"


def test_a_table_beside_class_folders_must_agree_with_them(tmp_path):
    class_folders(tmp_path, 15)

    def table(shift):
        rows = ((n, f"{n}.png", NAMES[(n + shift) % 3]) for n in range(15))
        write_rows(tmp_path / "about.csv", [("age", "scan", "finding"), *rows])

    table(0)
    check(tmp_path, (12, 0, 3))
    table(1)
    with pytest.raises(InputError, match=r"a table says otherwise.*about\.csv"):
        load(tmp_path)


def test_names_that_only_look_odd_can_be_vouched_for(tmp_path):
    labels = ["+", "-", "1.125", "a|b"]
    source = write_source(tmp_path, "manifest", labels * 2, site=["EU", "NA"] * 4)
    keys = {"data.classes": labels, "data.site-column": "site", "partition.scheme": "column"}
    pool = load(source, keys).pool
    assert (pool.labels.tolist(), pool.sites) == ([0, 1, 2, 3] * 2, ["EU", "NA"])


def test_arrays_of_one_label_load(tmp_path):
    images, labels = np.stack([banded(n % 3) for n in range(12)]), np.arange(12)[:, None] % 3
    np.savez(tmp_path / "one.npz", train_images=images, train_labels=labels, classes=NAMES)
    check(tmp_path / "one.npz", (9, 0, 3))


def test_labels_that_count_from_1_keep_their_numbers(tmp_path):
    write_idx(tmp_path, np.stack([banded(n % 3) for n in range(15)]), 1 + np.arange(15) % 3)
    notes = check(tmp_path, (12, 0, 3), right={(0, "1"), (1, "2"), (2, "3")})
    assert "No training examples of: 0" in notes


def test_domains_with_lists_that_have_no_headings_are_sites(tmp_path):
    for domain in ("cartoon", "photo"):
        class_folders(tmp_path / domain, 15)
        rows = [(f"{domain}/{NAMES[n % 3]}/{n}.png", 1 + n % 3) for n in range(15)]
        write_rows(tmp_path / f"{domain}_train.txt", rows, " ")
    check(tmp_path, (24, 0, 6), {"partition.scheme": "column"})


@pytest.mark.parametrize("prefix", ["", "hf:"])
def test_a_hidden_test_split_is_passed_over(tmp_path, prefix):
    for split, count in (("train", 9), ("validation", 6), ("test", 3)):
        labels = [-1 if split == "test" else n % 3 for n in range(count)]
        images = [banded(n % 3) for n in range(count)]
        write_parquet(tmp_path / f"{split}.parquet", images, labels, {"label": NAMES})
    assert "no labels" in check(f"{prefix}{tmp_path}", (9, 0, 6))


def test_parquet_takes_the_same_keys(tmp_path):
    splits, cases = ["train"] * 18 + ["val"] * 6 + ["test"] * 6, [n // 2 for n in range(30)]
    columns = {"dx": NAMES * 10, "fold": splits, "case_id": cases}
    write_parquet(tmp_path / "a.parquet", [banded(n % 3) for n in range(30)], [0] * 30, **columns)
    with pytest.raises(InputError, match=r"'case_id' of .* looks like a group"):
        load(tmp_path, {"data.label-column": "dx"})
    check(tmp_path, (18, 6, 6), {"data.label-column": "dx", "data.split-column": "fold"})


def test_the_same_image_on_both_sides_is_refused_or_dropped(tmp_path):
    images = pictures(8)
    images[7] = images[1]
    source = write_source(
        tmp_path, "manifest", [0, 1] * 4, images, split=["train"] * 5 + ["test"] * 3
    )
    with pytest.raises(InputError, match=r"1 of the 3 test.*7\.png.* as .*1\.png.*drop-duplicates"):
        load(source)
    assert load(source, {"data.drop-duplicates": True}).test.tolist() == [5, 6]
    assert "They raise its scores" in load(source, {"data.strict": False}).caveats[0]


def test_a_class_with_a_dot_survives_the_stored_experiment(tmp_path):
    source = write_source(tmp_path / "d", "manifest", ["1.5", "2.5", "3.5"] * 5)
    keys = {"data.source": source, "data.rename": {"1.5": "low", "2.5": "low"}, "rounds": 1}
    keys |= {"method": "fedavg", "partition.clients": QUICK["partition.clients"] // 2}
    summary = quick_run(tmp_path / "run", keys)
    assert [one["name"] for one in summary["classes"]] == ["3.5", "low"]
    assert quick_run(tmp_path / "run", keys, resume=True) == summary
