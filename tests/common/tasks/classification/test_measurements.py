"""A label that measures something is never trained as classes, and numbered classes still are."""

import numpy as np
import pytest
from data_files import load_any, pictures, write_source
from row_files import write_csv

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.labels import Labels

RNG = np.random.default_rng(0)
BOTH_KEYS = r'looks like a measurement.*data\.task = "regression".*data\.task = "single-label"'
MEASUREMENTS = {
    "depths": RNG.normal(2.9, 0.4, 200).round(3),
    "scores": RNG.integers(2, 16, 200) / 2,
    "ages": RNG.normal(55, 14, 200).astype(int),
    "many ages": RNG.integers(18, 90, 1500),
    "costs": RNG.integers(100, 900, 200),
}
CLASSES = {
    "a hundred": np.arange(200) % 100,
    "a long tail": np.repeat(np.arange(40), 60 // np.arange(1, 41)),
    "codes": np.arange(200) % 2 + 1.0,
    "many codes": np.arange(300) % 25 + 101,
}


def write(root, kind, labels, heading="label"):
    if kind != "table":
        return write_source(root, kind, labels, pictures(len(labels)))
    rows = [{"x": RNG.normal(), heading: label} for label in labels]
    return str(write_csv(root / "rows.csv", rows))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("table", name) for name in MEASUREMENTS]
    + [(kind, name) for kind in ("manifest", "npz", "parquet") for name in ("depths", "ages")],
)
def test_a_measurement_is_refused_with_both_keys(tmp_path, kind, name):
    source = write(tmp_path, kind, MEASUREMENTS[name])
    for keys in ({}, {"data.strict": False}):
        with pytest.raises(InputError, match=BOTH_KEYS):
            load_any(source, keys)


def test_decimal_commas_are_no_findings_and_a_gap_hides_no_measurement(tmp_path):
    cells = [str(score).replace(".", ",").removesuffix(",0") for score in MEASUREMENTS["scores"]]
    with pytest.raises(InputError, match=BOTH_KEYS):
        load_any(write(tmp_path, "table", [*cells, "NA"]))


def test_a_heading_settles_numbers_that_count_from_zero(tmp_path):
    source = write(tmp_path, "table", CLASSES["a hundred"], "Age")
    with pytest.raises(InputError, match=BOTH_KEYS):
        load_any(source, {"data.label-column": "Age"})


@pytest.mark.parametrize("kind", ["table", "npz"])
@pytest.mark.parametrize("name", CLASSES)
def test_numbered_classes_need_no_key(tmp_path, kind, name):
    pool = load_any(write(tmp_path, kind, CLASSES[name])).pool
    assert [int(pool.spec.classes[label]) for label in pool.labels] == CLASSES[name].tolist()


def test_a_few_grades_and_class_folders_are_classes(tmp_path):
    grades = load_any(write(tmp_path, "table", [0, 0.5, 1, 2] * 10)).pool
    assert grades.spec.classes == ("0", "0.5", "1", "2")
    ages = MEASUREMENTS["ages"].astype(str)
    assert set(load_any(write(tmp_path / "a", "folders", ages)).pool.spec.classes) == set(ages)


@pytest.mark.parametrize("name", ["depths", "ages"])
def test_the_user_may_call_them_classes(tmp_path, name):
    pool = load_any(
        write(tmp_path, "table", MEASUREMENTS[name]), {"data.task": "single-label"}
    ).pool
    assert [float(pool.spec.classes[label]) for label in pool.labels] == MEASUREMENTS[name].tolist()


def test_an_earlier_format_keeps_its_classes_and_its_cache_settles_nothing(tmp_path):
    source = write(tmp_path, "npz", MEASUREMENTS["ages"])
    assert load_any(source, {"format": 2}).pool.labels.tolist() == MEASUREMENTS["ages"].tolist()
    with pytest.raises(InputError, match=BOTH_KEYS):
        load_any(source)


def numbers(cells, **keys):
    labels = Labels("a.csv", cells, lambda row: f"line {row + 2}", len(cells))
    return labels.as_numbers(Data(**keys))


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (["2.929", "-1", "1e3", 4, 0.5, [7.0]], {}, [2.929, -1, 1000, 4, 0.5, 7]),
        (["2,929", "3,5"], {}, [2.929, 3.5]),
        (["2,929", "3"], {"decimal": "."}, [2929, 3]),
        (["2,929", "3"], {"decimal": ","}, [2.929, 3]),
    ],
)
def test_cells_become_float32(cells, keys, expected):
    np.testing.assert_array_equal(numbers(cells, **keys), np.float32(expected), strict=True)


@pytest.mark.parametrize("cell", ["", "NA", "<5", "1e99", "-999", float("nan"), [0, 1], "2.5"])
def test_a_cell_without_a_measurement_is_refused_by_its_place(cell):
    with pytest.raises(InputError, match=r"line 3: .* is no measurement"):
        numbers(["1,5", cell], missing=["-999"])


@pytest.mark.parametrize("cells", [["2,929", "3"], ["2,5", "2.929"]])
def test_a_mark_that_may_stand_between_thousands_is_the_users_to_settle(cells):
    with pytest.raises(InputError, match=r"data\.decimal"):
        numbers(cells)
