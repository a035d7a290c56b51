"""`data.mapping` makes of a site's own file the table that the experiment knows."""

import json

import numpy as np
import pytest
from row_files import by_site, federation, patients, run, without, write_csv

from fedmeadow import api
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site_info import describe_site
from fedmeadow.common.errors import ColumnError, ExperimentError, InputError
from fedmeadow.strategies.experiment import make_experiment

ROWS = patients()
WARDS = {"cardiac": "serce", "general": "ogólny", "surgery": "chirurgia"}
MAPPING = [
    {"column": "age", "heading": "miesiące", "factor": 1 / 12, "offset": 20},
    {"column": "dose", "factor": 1000},
    {"column": "ward", "values": {own.upper(): usual for usual, own in WARDS.items()}},
    {"column": "label", "heading": "stan", "values": {"1": "ill", "2": "well"}},
]
AT_WEST = [entry | {"site": "west"} for entry in MAPPING]


def as_west_writes(row):
    return {
        "miesiące": (int(row["age"]) - 20) * 12,
        "dose": f"{float(row['dose']) / 1000:.5f}".replace(".", ",") if row["dose"] else -999,
        "smoker": row["smoker"],
        "ward": WARDS[row["ward"]],
        "stan": 1 if row["label"] == "ill" else 2,
    }


WEST = list(map(as_west_writes, ROWS[2::3]))


def assert_same_examples(found, expected):
    rows = np.arange(len(ROWS))
    np.testing.assert_allclose(found.pool.inputs(rows), expected.pool.inputs(rows), rtol=1e-6)
    np.testing.assert_array_equal(found.pool.labels, expected.pool.labels)


def test_a_sites_file_reads_as_the_others_do(tmp_path):
    plain = federation(by_site(tmp_path, ROWS))
    write_csv(tmp_path / "west.csv", WEST, separator=";")
    assert_same_examples(federation(tmp_path, {"data.mapping": AT_WEST}), plain)


def test_a_sites_rows_in_one_file_read_as_the_others_do(tmp_path):
    blank = dict.fromkeys([*ROWS[0], *WEST[0]], "")
    rows = [
        blank | (as_west_writes(row) | {"site": "West"} if row["site"] == "west" else row)
        for row in ROWS
    ]
    mapped = federation(write_csv(tmp_path / "mixed.csv", rows), {"data.mapping": AT_WEST})
    assert_same_examples(mapped, federation(write_csv(tmp_path / "plain.csv", ROWS)))


def test_two_columns_and_two_codes_can_trade_places(tmp_path):
    other = {"yes": "no", "no": "yes"}
    rows = [r | {"age": r["dose"], "dose": r["age"], "smoker": other[r["smoker"]]} for r in ROWS]
    mapping = [
        {"column": "age", "heading": "dose"},
        {"column": "dose", "heading": "age"},
        {"column": "smoker", "values": other},
    ]
    mapped = federation(write_csv(tmp_path / "swapped.csv", rows), {"data.mapping": mapping})
    assert_same_examples(mapped, federation(write_csv(tmp_path / "plain.csv", ROWS)))


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ([{"column": "age", "factor": 2, "site": "wset"}], "names the site 'wset'"),
        ([{"column": "age", "heading": "agee"}], "no column 'agee'. Did you mean 'age'"),
        ([{"column": "years", "factor": 2, "site": "west"}], "has no column 'years'"),
        ([{"column": "age", "factor": 2}, {"column": "AGE", "offset": 1}], "two entries"),
        ([{"column": "ward", "factor": 2}], "line 2: the column 'ward' holds"),
        ([{"column": "age", "factor": 0}], "must not be 0"),
    ],
)
def test_a_slip_in_a_mapping_is_named(mapping, message, tmp_path):
    with pytest.raises(InputError, match=message):
        federation(write_csv(tmp_path / "rows.csv", ROWS), {"data.mapping": mapping})


def report_of(folder, rows, own, asked=()):
    file = write_csv(folder / "export.csv", rows)
    site = SiteSettings(name="west", data=str(file), state=str(folder), reading=json.dumps(own))
    experiment = make_experiment({"data": {"kind": "table", "mapping": list(asked)}})
    return {column.name: column for column in describe_site(site, experiment)[0].inputs.columns}


def test_a_real_site_applies_its_own_mapping_and_never_the_servers(tmp_path):
    own = without(ROWS[2::3], "site")
    plain = report_of(tmp_path, own, {})
    mapped = report_of(tmp_path, WEST, {"data.mapping": AT_WEST})
    assert mapped["age"].sums == pytest.approx(plain["age"].sums)
    assert mapped["ward"].categories == plain["ward"].categories
    prying = [{"column": "seen", "heading": "label"}]
    with pytest.raises(ExperimentError, match="A site applies only its own"):
        report_of(tmp_path, own, {}, prying)
    assert report_of(tmp_path, own, {"data.mapping": []}, prying) == plain
    assert report_of(tmp_path, own, {}, [prying[0] | {"site": "east"}]) == plain


def test_a_model_answers_a_mapped_file_as_it_does_a_plain_one(tmp_path):
    model = tmp_path / "run"
    run(write_csv(tmp_path / "rows.csv", patients(seed=1)), model, {"rounds": 1})
    plain = write_csv(tmp_path / "plain.csv", without(ROWS[2::3], "site"))
    own = write_csv(tmp_path / "own.csv", WEST)
    keys = {"data.mapping": MAPPING}
    answers = [api.predict(model, plain), api.predict(model, own, overrides=keys)]
    expected, found = ([row["confidence"] for row in rows] for rows in answers)
    assert found == pytest.approx(expected)
    assert api.evaluate(model, own, overrides=keys)["auroc"] == api.evaluate(model, plain)["auroc"]
    assert api.adapt(model, own, to=tmp_path / "adapted.safetensors", overrides=keys)[
        "samples"
    ] == len(WEST)
    without_wards = {"data.mapping": [entry for entry in MAPPING if entry["column"] != "ward"]}
    with pytest.raises(ColumnError, match="does not know in 50 of 50 rows"):
        api.evaluate(model, own, overrides=without_wards)
    with pytest.raises(ColumnError, match="does not know"):
        api.adapt(model, own, to=tmp_path / "other.safetensors", overrides=without_wards)
