"""The clients agree on one encoding from sums and counts, and what is suspicious is said."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from row_files import by_site, federation, patients, without, write_csv

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.tables.spec import ColumnSummary
from fedmeadow.common.models.spec import networks_of

ROWS = patients()
WARDS = ["surgery", "cardiac", "general"]


def with_column(heading, cell):
    return [row | {heading: cell(n, row)} for n, row in enumerate(ROWS)]


def names(found):
    return [column.name for column in found.pool.spec.inputs.columns]


def test_the_inputs_are_those_that_pooling_the_training_rows_would_give(tmp_path):
    found = federation(write_csv(tmp_path / "rows.csv", ROWS))
    train = np.concatenate([own.train for own in found.clients.values()])
    numbers = np.array(
        [[r["age"], r["dose"] or "nan", int(r["smoker"] == "yes")] for r in ROWS], float
    )
    scaled = np.nan_to_num((numbers - np.nanmean(numbers[train], 0)) / np.nanstd(numbers[train], 0))
    wards = [[row["ward"] == ward for ward in ("cardiac", "general", "surgery")] for row in ROWS]
    expected = np.column_stack([scaled[:, :2], np.isnan(numbers[:, 1]), scaled[:, 2], wards])
    stored = torch.from_numpy(found.pool.inputs(np.arange(len(ROWS))))
    np.testing.assert_allclose(
        networks_of(found.pool.spec).preprocessing()(stored), expected, atol=1e-5
    )
    assert found.caveats == []


def test_a_site_that_is_left_out_has_no_say(tmp_path):
    rows = with_column("age", lambda _, row: "900" if row["site"] == "west" else row["age"])
    found = federation(write_csv(tmp_path / "rows.csv", rows), {"partition.leave-out": "west"})
    assert found.pool.spec.inputs.columns[0].mean < 80


def test_nothing_is_sent_of_very_few_rows(tmp_path):
    rows = with_column("ward", lambda n, row: "leprosy" if n < 12 else row["ward"])
    rows = [row | {"weight": 70 + n if n < 12 else ""} for n, row in enumerate(rows)]
    found = federation(write_csv(tmp_path / "rows.csv", rows))
    reports = found.pool.pooled.client_reports({"east": np.arange(0, len(rows), 3)}, Experiment())
    summaries = reports["east"].columns
    assert "leprosy" not in repr(summaries)
    assert (summaries[-1].name, summaries[-1].known, summaries[-1].sums) == ("weight", 0, None)
    assert found.pool.inputs(np.array([0]))[0, 3] == -1
    assert "weight" not in names(found)
    assert "no client has 5 patients" in found.caveats[0]


def test_impossible_sums_are_refused():
    with pytest.raises(ValidationError, match="no numbers have these sums"):
        ColumnSummary(name="age", holds="numbers", known=5, sums=(500, 10))


def at_west(heading, change):
    return with_column(
        heading, lambda _, r: change(r[heading]) if r["site"] == "west" else r[heading]
    )


def test_a_column_that_a_site_lacks(tmp_path):
    sites = by_site(tmp_path, ROWS)
    write_csv(sites / "west.csv", without(ROWS[2::3], "site", "age"))
    with pytest.raises(InputError, match="The column 'age' is lacking at west"):
        federation(sites)
    found = federation(sites, {"data.strict": False})
    assert found.pool.spec.inputs.columns[0].flagged
    assert "read as missing there" in found.caveats[0]
    assert names(federation(sites, {"data.drop-columns": ["Age"]})) == ["dose", "smoker", "ward"]


def test_a_column_that_a_site_holds_as_text(tmp_path):
    rows = at_west("age", lambda age: "old" if int(age) > 55 else "young")
    with pytest.raises(InputError, match="'age' holds text at west, and numbers at east, north"):
        federation(by_site(tmp_path / "sites", rows))
    with pytest.raises(InputError, match="line 4: the column 'age' holds"):
        federation(write_csv(tmp_path / "rows.csv", rows))


@pytest.mark.parametrize(
    ("rows", "caveat"),
    [
        (at_west("dose", lambda _: ""), "'dose' is empty at west"),
        (with_column("income", lambda n, _: n * 7919 % 1009), "'income' is unique in every row"),
        (with_column("age", lambda n, row: row["age"] if n % 50 else -999), "such as -999"),
    ],
)
def test_what_is_suspicious_is_a_caveat(rows, caveat, tmp_path):
    assert caveat in " ".join(federation(write_csv(tmp_path / "rows.csv", rows)).caveats)


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("n", lambda n, _: 500 + n),
        ("RecordID", lambda n, _: n * 7919 % 1009),
        ("who", lambda n, _: f"x{n}y"),
    ],
)
def test_an_identifier_is_left_out(heading, cell, tmp_path):
    found = federation(write_csv(tmp_path / "rows.csv", with_column(heading, cell)))
    assert names(found) == ["age", "dose", "smoker", "ward"]
    assert (heading, "they identify rows") in found.pool.spec.inputs.left_out


def test_patients_stay_on_one_side_and_a_study_arm_is_a_feature(tmp_path):
    file = write_csv(tmp_path / "rows.csv", with_column("subject", lambda n, _: n % 51))
    with pytest.raises(InputError, match=r"'subject' of .* looks like a group"):
        federation(file)
    found = federation(file, {"data.group-column": "subject"})
    train = np.concatenate([own.train for own in found.clients.values()])
    assert not set(train % 51) & set(found.test % 51)
    arms = write_csv(tmp_path / "arms.csv", with_column("group", lambda n, _: "ab"[n % 2]))
    assert "group" in names(federation(arms))


def test_sites_may_answer_yes_and_no_in_their_own_ways(tmp_path):
    plain = federation(by_site(tmp_path / "plain", ROWS)).pool.spec
    digits = at_west("smoker", lambda answer: int(answer == "yes"))
    assert federation(by_site(tmp_path / "digits", digits)).pool.spec == plain
    third = at_west("smoker", lambda answer: answer.replace("no", "formerly"))
    real = {"data.columns": [{"name": "smoker", "differs": True}]}
    smoker = federation(by_site(tmp_path / "third", third), real).pool.spec.inputs.columns[2]
    assert smoker.categories == ("no", "yes", "formerly")


def test_a_mistyped_column_is_not_passed_over(tmp_path):
    with pytest.raises(InputError, match=r"no column 'wrad'\. Did you mean 'ward'"):
        federation(write_csv(tmp_path / "rows.csv", ROWS), {"data.drop-columns": "wrad"})


@pytest.mark.parametrize("privacy", [{"privacy.secure": True}, {"privacy.epsilon": 8.0}])
def test_under_privacy_the_columns_must_be_declared(privacy, tmp_path):
    file = write_csv(tmp_path / "rows.csv", ROWS)
    with pytest.raises(InputError, match=r"range or categories in data\.columns"):
        federation(file, privacy)
    declared = [{"name": "age", "range": [20, 100]}, {"name": "ward", "categories": WARDS}]
    age, ward = federation(file, privacy | {"data.columns": declared}).pool.spec.inputs.columns
    assert (age.mean, age.scale, ward.categories, ward.shares) == (60, 20, tuple(WARDS), ())
