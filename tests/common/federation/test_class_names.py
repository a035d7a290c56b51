"""Classes and sites never split or merge in silence."""

import re

import numpy as np
import pytest
from data_files import FORMATS, load, notes_of, pictures, write_idx, write_parquet, write_source

from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.source import CachedSource
from fedmeadow.common.notices import Notices
from fedmeadow.common.tasks.classification.targets.classes import Classes

COLUMN = {"partition.scheme": "column"}
TABLES = FORMATS[1:]


def named_labels(source):
    index = CachedSource(str(source)).index
    return [index.targets.names[label] for label in index.targets.values.tolist()]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("pair", [("01", "1"), ("type 007", "type 7")])
def test_one_number_in_two_spellings_is_refused_unless_both_are_listed(tmp_path, kind, pair):
    source = write_source(tmp_path, kind, [*pair, "2"] * 5)
    with pytest.raises(InputError, match=rf"'{pair[1]}' and '{pair[0]}'.*data\.classes"):
        load(source)
    assert load(source, {"data.classes": [*pair, "2"]}).pool.spec.classes == (*pair, "2")


@pytest.mark.parametrize("other", ["07", "7.0"])
def test_real_sites_cannot_spell_one_number_in_two_ways(other):
    with pytest.raises(InputError, match=f"a has the class '7', and b has '{other}'"):
        Classes.agree({"a": ["1", "7"], "b": ["1", other]}, [], True, Notices())


def test_names_that_differ_on_purpose_pass_without_a_word(tmp_path):
    names = ["0.5", "0.05", "1.1", "1.10", "10", "100", "00", "normal", "abnormal", "B1", "B2"]
    sites = [f"site {n % len(names) // 2}" for n in range(5 * len(names))]
    federation = load(write_source(tmp_path, "npz", names * 5, site=sites), COLUMN)
    assert (set(federation.pool.spec.classes), federation.notes) == (set(names), [])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("pair", [("Cat", "cat"), ("Masse", "Maße")])
def test_a_merge_by_case_is_said(tmp_path, kind, pair):
    federation = load(write_source(tmp_path, kind, [*pair, "b"] * 5))
    assert len(federation.pool.spec.classes) == 2
    assert (
        f"one class, since case does not count: '{pair[0]}' and '{pair[1]}'" in federation.notes[0]
    )


def test_a_merge_by_case_between_real_sites_is_said():
    notices = Notices()
    Classes.agree({"x": ["a", "b"], "y": ["A", "b"]}, [], True, notices)
    [note] = notices.texts()
    assert "'A' and 'a'" in note


@pytest.mark.parametrize("kind", TABLES)
def test_one_sites_misspelling_is_refused(tmp_path, kind):
    labels = ["benign", "malignant"] * 10 + ["benign", "malignent"] * 5
    source = write_source(tmp_path, kind, labels, site=[*"a" * 10, *"b" * 10, *"c" * 10])
    with pytest.raises(InputError, match=r"site 'c' alone has .*'malignent'.*'malignant'"):
        load(source, COLUMN)
    assert len(load(source, COLUMN | {"data.classes": sorted(set(labels))}).pool.spec.classes) == 3
    # Other schemes ignore the column of sites, so the name is one of some rows.
    assert "nearly the same name: 'malignant' and 'malignent'" in notes_of(source)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_misspelling_in_some_rows_is_said(tmp_path, kind):
    source = write_source(tmp_path, kind, ["benign", "malignant"] * 10 + ["malignent"])
    assert "nearly the same name: 'malignant' and 'malignent'" in notes_of(source)


@pytest.mark.parametrize("other", ["**a b**", "<b>a b</b>&nbsp;", "a b.", "a_b", "\uff41 b"])
def test_stray_marks_in_a_sites_name_are_said(tmp_path, other):
    source = write_source(tmp_path, "npz", ["x", "y", "z"] * 6, site=["a b", other] * 9)
    [note] = load(source, COLUMN).notes
    assert "different sites" in note
    assert f"'{other}'" in note


@pytest.mark.parametrize("other", ["**a b**", "<b>a b</b>&nbsp;", "a_b", "\uff41 b"])
def test_stray_marks_in_the_name_of_a_class_are_refused(tmp_path, other):
    with pytest.raises(InputError, match=re.escape(f'data.rename = {{ "{other}" = "a b" }}')):
        load(write_source(tmp_path, "npz", ["a b", other, "z"] * 6))


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("word", ["<NA>", "--", "#NV"])
def test_a_word_for_missing_is_no_label_and_no_site(tmp_path, kind, word):
    cells = ["a", "b", word] * 5
    with pytest.raises(InputError, match=f"'{word}' is no label"):
        load(write_source(tmp_path / "labels", kind, cells))
    with pytest.raises(InputError, match=f"'{word}' is no site"):
        load(write_source(tmp_path / "sites", kind, [*"ababa"] * 3, site=cells), COLUMN)


@pytest.mark.parametrize("sites", [["a", ""], ["a", "nan"], [1.0, np.nan]])
def test_an_npz_with_unknown_sites_is_refused_where_sites_are_used(tmp_path, sites):
    source = write_source(tmp_path, "npz", [*"aabb"] * 5, site=sites * 10)
    with pytest.raises(InputError, match="is no site"):
        load(source, COLUMN)
    assert load(source).pool.spec.classes == ("a", "b")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_word_that_may_be_a_grade_is_used_and_said(tmp_path, kind):
    source = write_source(tmp_path, kind, ["None", "Mild"] * 5)
    assert "'None' is read as a class" in notes_of(source)
    assert not notes_of(source, {"data.classes": ["None", "Mild"]})


@pytest.mark.parametrize(
    ("sites", "said"),
    [
        (["01", "1"], "different sites: '01' and '1'"),
        (["A", "a"], "one site, since case does not count: 'A' and 'a'"),
        (["EU", "NA"], "'NA' is read as a site"),
    ],
)
def test_doubtful_sites_are_said(tmp_path, sites, said):
    assert said in notes_of(write_source(tmp_path, "npz", [*"aabb"] * 5, site=sites * 10), COLUMN)


def test_labels_in_bytes_that_are_not_utf8_stay_apart(tmp_path):
    source = write_source(tmp_path, "npz", [b"th\xe9", b"th\xe8"])
    assert named_labels(source) == [r"th\xe9", r"th\xe8"]


@pytest.mark.parametrize(
    ("kind", "stray"), [("npz", 9999), ("npz", 99), ("parquet", 999), ("hub", 999), ("idx", 255)]
)
def test_a_stray_number_does_not_make_many_classes(tmp_path, kind, stray):
    labels = [*range(10), *range(10), stray]
    if kind == "idx":
        source = write_idx(tmp_path, pictures(21), labels)
    else:
        source = write_source(tmp_path, kind, labels)
    with pytest.raises(InputError, match=f"the label {stray}, and none of the"):
        load(source)


def test_a_site_may_hold_few_of_many_numbered_classes(tmp_path):
    assert named_labels(write_source(tmp_path / "a", "npz", [3, 3, 3, 40, 998]))[-1] == "998"
    names = [f"class {n}" for n in range(100)]
    named = write_source(tmp_path / "b", "npz", [0, 1, 2, 3, 99], classes=names)
    assert named_labels(named)[-1] == "class 99"


def write_shards(root, **files):
    """Each file holds one example of each of its names."""
    for file, names in files.items():
        numbers = list(range(len(names or "ab")))
        stored = {"label": names} if names else None
        write_parquet(root / f"{file}.parquet", pictures(len(numbers)), numbers, stored)
    return root


def test_parquet_files_are_matched_by_their_names(tmp_path):
    write_shards(tmp_path, train_0="abc", train_1="db", test="cba")
    assert named_labels(tmp_path) == [*"abc", *"db", *"cba"]
    assert CachedSource(str(tmp_path)).index.targets.names == [*"abcd"]


def test_numbered_sites_of_parquet_files_are_matched_by_their_names(tmp_path):
    for file, names in (("train", "ns"), ("test", "sn")):
        write_parquet(
            tmp_path / f"{file}.parquet", pictures(2), [0, 1], {"site": names}, site=[0, 1]
        )
    assert CachedSource(str(tmp_path)).index.sites == [*"0110"]


@pytest.mark.parametrize(
    ("files", "prefix", "listed", "message"),
    [
        ({"train": "ab", "test": "xy"}, "", "", "names its numbers x, y"),
        ({"train_0": "", "train_1": "ab", "test": "ba"}, "", "", "'b' has the number 1 in"),
        ({"train": "ab", "test": "ba"}, "", "a\nb", "Remove classes.txt"),
        ({"train": "ab", "test": "ba"}, "hf:", "", "without 'hf:'"),
        ({"train/0": "ab", "test/0": "ba"}, "hf:", "", "without 'hf:'"),
    ],
)
def test_parquet_names_that_cannot_be_matched_are_refused(tmp_path, files, prefix, listed, message):
    write_shards(tmp_path, **files)
    if listed:
        (tmp_path / "classes.txt").write_text(listed)
    with pytest.raises(InputError, match=message):
        named_labels(f"{prefix}{tmp_path}")


def test_what_a_partitioner_leaves_out_is_said(tmp_path):
    source = write_source(tmp_path, "npz", [0, 1, 2] * 10)
    mode = "class_assignment_mode='deterministic'"
    call = f"PathologicalPartitioner(num_classes_per_partition=2, {mode})"
    flower = {"partition.scheme": "flower", "partition.partitioner": call}
    assert load(source, flower | {"partition.min-samples": 20}).notes == [
        "The partitioner leaves client-0 below partition.min-samples = 20.",
        "The partitioner left out 8 of the 24 training examples.",
        "No training examples of: 2.",
    ]
