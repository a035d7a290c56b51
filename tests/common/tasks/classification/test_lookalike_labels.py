"""Labels that may be one class, and findings that a site may not record."""

import re
import tomllib

import numpy as np
import pytest
from row_files import by_site, federation, write_csv

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.federation.pool import open_source
from fedmeadow.common.tasks.classification.targets.findings import Findings


def table(file, labels, **columns):
    noise = np.random.default_rng(len(labels)).normal(size=len(labels))
    rows = [
        {"x": f"{x:.4f}", "label": label} | {name: cells[row] for name, cells in columns.items()}
        for row, (x, label) in enumerate(zip(noise, labels, strict=True))
    ]
    return write_csv(file, rows)


def counted(source, data=None, **keys):
    index = open_source(str(source), Reading(data or Data(**keys)), None).index
    return dict(zip(index.targets.names, index.targets.counts().tolist(), strict=True))


def test_a_full_stop_makes_no_class_of_its_own(tmp_path):
    file = table(tmp_path / "t.csv", ["cancer"] * 30 + ["cancer."] + ["benign"] * 9 + ["n.o.s."])
    assert counted(file) == {"benign": 9, "cancer": 31, "n.o.s.": 1}
    assert len(counted(file, classes=["benign", "cancer", "cancer.", "n.o.s."])) == 4
    assert len(counted(file, Data().read_as_0_3())) == 4
    notices = open_source(str(file), Reading(), None).index.notices
    assert any("'cancer.' is read as 'cancer'" in notice.text for notice in notices)


def test_a_test_file_may_end_its_labels_in_full_stops(tmp_path):
    table(tmp_path / "train.csv", ["<=50K", ">50K"] * 10)
    table(tmp_path / "test.csv", ["<=50K.", ">50K."] * 4)
    assert counted(tmp_path) == {"<=50K": 14, ">50K": 14}


def test_a_test_split_must_share_a_class_with_training(tmp_path):
    table(tmp_path / "train.csv", ["low", "high"] * 10)
    table(tmp_path / "test.csv", ["poor", "rich"] * 4)
    with pytest.raises(InputError, match=r"tested only on poor, rich.*data.rename"):
        counted(tmp_path)
    assert counted(tmp_path, rename={"poor": "low", "rich": "high"}) == {"high": 14, "low": 14}


@pytest.mark.parametrize("twins", [("Rh C", "Rh c"), ("AA", "Aa")])
def test_the_user_says_whether_the_case_of_a_symbol_counts(twins, tmp_path):
    first, second = twins
    file = table(tmp_path / "t.csv", [first] * 7 + [second] * 5 + ["other"] * 3)
    with pytest.raises(InputError, match=r"data\.rename"):
        counted(file)
    assert counted(file, rename={second: "second"}) == {first: 7, "other": 3, "second": 5}
    assert counted(file, rename={second: first}) == {first: 12, "other": 3}
    assert counted(file, Data().read_as_0_3()) == {second: 12, "other": 3}
    lacking_it = table(tmp_path / "site.csv", [first] * 7 + ["other"] * 3)
    assert counted(lacking_it, rename={second: "second"}) == {first: 7, "other": 3}


def test_the_case_of_words_does_not_count(tmp_path):
    file = table(tmp_path / "t.csv", ["Type A", "type a", "TYPE A", "No", "no", "NO"])
    assert list(counted(file).values()) == [3, 3]


@pytest.mark.parametrize(
    ("usual", "slip", "rows"), [("non-smoker", "non smoker", 30), ("malignant", "malignent", 1)]
)
def test_a_mistyped_class_is_refused_with_its_cure(usual, slip, rows, tmp_path):
    file = table(tmp_path / "t.csv", [usual] * 50 + [slip] * rows + ["other"] * 20)
    with pytest.raises(InputError, match=f'data.rename = {{ "{slip}" = "{usual}" }}'):
        counted(file)
    assert counted(file, rename={slip: usual})[usual] == 50 + rows
    assert counted(file, classes=[usual, slip, "other"])[slip] == rows


def test_common_classes_of_similar_names_are_no_slip(tmp_path):
    file = table(tmp_path / "t.csv", ["hypertension"] * 50 + ["hypotension"] * 9)
    assert len(counted(file)) == 2


def test_an_empty_cell_among_several_labels_means_no_finding(tmp_path):
    file = table(tmp_path / "t.csv", ["edema|mass", "", "mass", ""] * 5)
    assert counted(file) == {"edema": 5, "mass": 10}


def test_rows_without_any_finding_need_the_findings_listed(tmp_path):
    file = table(tmp_path / "t.csv", ["No Finding"] * 5)
    with pytest.raises(InputError, match="no finding at all"):
        counted(file, task="multi-label")
    assert counted(file, task="multi-label", classes=["edema", "mass"]) == {"edema": 0, "mass": 0}


@pytest.mark.parametrize("a_file_each", [False, True])
def test_a_finding_that_one_site_never_records_is_refused(a_file_each, tmp_path):
    labels = ["edema|mass", "mass", "edema|nodule", "nodule"] * 15 + ["mass|nodule", "mass"] * 30
    source = table(tmp_path / "t.csv", labels, site=["north"] * 60 + ["south"] * 60)
    if a_file_each:
        headings, *lines = (line.split(",") for line in source.read_text().splitlines())
        rows = [dict(zip(headings, line, strict=True)) for line in lines]
        source = by_site(tmp_path / "sites", rows)
    with pytest.raises(InputError, match=r"'edema' never occurs at south.*data.rename"):
        federation(source)
    without = federation(source, {"data.rename": {"edema": "none"}}).pool
    assert (without.spec.classes, without.labels.sum(0).tolist()) == (("mass", "nodule"), [90, 60])
    listed = federation(source, {"data.classes": ["edema", "mass", "nodule"]}).pool
    assert listed.labels[:, 0].sum() == 30


def test_a_small_site_may_lack_a_finding_by_chance_unless_it_hides_its_counts():
    held = {"north": ["edema", "mass"], "south": ["mass"]}
    counts = {"north": {0: 95, 1: 5, 2: 50, 3: 50}, "south": {0: 40, 2: 20, 3: 20}}
    assert not list(Findings.unrecorded(["edema", "mass"], held, counts))
    [fault] = Findings.unrecorded(["edema", "mass"], held, {})
    assert "'edema' never occurs at south" in fault


def test_rows_without_a_label_are_left_out_only_if_asked(tmp_path):
    file = table(tmp_path / "t.csv", ["ill", "well", "ill", "", "NA"] * 6)
    with pytest.raises(InputError, match=r"12 of 30 rows.*data\.drop-unlabelled"):
        counted(file)
    assert counted(file, drop_unlabelled=True) == {"ill": 12, "well": 6}


@pytest.mark.parametrize("written", [(1, 2), (-1, 1)])
def test_a_site_that_numbers_the_classes_differently_is_refused(written, tmp_path):
    table(tmp_path / "sites" / "east.csv", [0, 1] * 20)
    table(tmp_path / "sites" / "west.csv", written * 15)
    sites = ["east"] * 40 + ["west"] * 30
    joined = table(tmp_path / "all.csv", [0, 1] * 20 + [*written] * 15, site=sites)
    for source in (tmp_path / "sites", joined):
        with pytest.raises(InputError, match="at west, and 0, 1 at east") as refusal:
            federation(source)
        offered = tomllib.loads(re.search(r"mapping = \[.*?\]", str(refusal.value))[0])["mapping"]
        assert federation(source, {"data.mapping": offered}).pool.labels.tolist() == [0, 1] * 35
    listed = {"data.classes": sorted(map(str, {0, 1, *written}))}
    assert len(federation(joined, listed).pool.spec.classes) == 3
