"""A column that names the patient is never a feature, and its cells get nowhere."""

import json

import numpy as np
import pytest
from row_files import SITES, by_site, federation, patients, run, without, write_csv

from fedmeadow import api
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site_info import describe_site
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.strategies.experiment import make_experiment

FEATURES = ["age", "dose", "smoker", "ward"]
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def name_of(patient):
    return f"Zq{LETTERS[patient % 26]}{LETTERS[patient // 26]} Doe"


def visits(columns, count=75, each=8):
    """Return the rows of `count` patients. `columns` maps a heading to each patient's cell."""
    rows = patients(count * each)
    for number, row in enumerate(rows):
        patient = number // each
        row["site"] = SITES[patient % 3]
        row |= {heading: cell(patient) for heading, cell in columns.items()}
    return rows


def features(found):
    return [column.name for column in found.pool.spec.inputs.columns]


def describe(folder, rows, asked=None, own=None):
    file = write_csv(folder / "site.csv", rows)
    reading = json.dumps(own or {})
    site = SiteSettings(name="east", data=str(file), state=str(folder), reading=reading)
    experiment = make_experiment(read_tables(None, {"data.kind": "table"} | (asked or {})))
    return describe_site(site, experiment)[0].model_dump_json()


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("patient_name", name_of),
        ("who", name_of),
        ("who", lambda patient: name_of(min(patient, 70))),
        ("surname", lambda patient: name_of(patient % 4)),
        ("Nachname", lambda patient: name_of(patient % 4)),
        ("insurer_ref", lambda patient: 1009 + patient * 79),
        ("subject_id", lambda patient: 500 + patient),
    ],
)
def test_with_groups_a_second_name_for_the_patient_is_left_out(heading, cell, tmp_path):
    rows = visits({"patient_id": str, heading: cell})
    for source in (write_csv(tmp_path / "rows.csv", rows), by_site(tmp_path / "sites", rows)):
        found = federation(source)
        assert features(found) == FEATURES
        assert found.caveats == []
    assert "Zq" not in describe(tmp_path, without(rows, "site"))


def test_what_is_constant_for_a_patient_is_still_a_feature(tmp_path):
    constant = {
        "height": lambda patient: 150 + patient % 20,
        "bmi": lambda patient: 20.5 + patient / 7,
        "drug_name": lambda patient: ("aspirin", "heparin", "statin", "none")[patient % 4],
    }
    rows = visits({"patient_id": str} | constant)
    assert set(features(federation(by_site(tmp_path, rows)))) == {*FEATURES, *constant}


def test_a_number_that_no_two_patients_share_is_refused_until_it_is_settled(tmp_path):
    rows = visits({"patient_id": str, "grams": lambda patient: 2500 + patient * 7919 % 1009})
    file = write_csv(tmp_path / "rows.csv", rows)
    with pytest.raises(InputError, match="another whole number in the column 'grams'"):
        federation(file)
    assert features(federation(file, {"data.drop-columns": "grams"})) == FEATURES
    assert "grams" in features(
        federation(file, {"data.columns": [{"name": "grams", "type": "number"}]})
    )


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("name", name_of),
        ("Patient Name", name_of),
        ("surname", name_of),
        ("patient_nm", name_of),
        ("LastName", name_of),
        ("email", lambda patient: f"{name_of(patient)[:4]}@example.org"),
        ("subject_id", name_of),
        ("subject_id", str),
        ("USUBJID", str),
        ("MRN", lambda patient: 80_000 + 13 * patient),
    ],
)
@pytest.mark.sampled
def test_without_groups_a_repeated_patient_is_refused_until_it_is_the_group(
    heading, cell, tmp_path
):
    rows = visits({heading: cell}, count=18, each=30)
    file = write_csv(tmp_path / "rows.csv", rows)
    for changes in ({}, {"data.drop-columns": heading}):
        with pytest.raises(InputError, match=f'data.group-column = "{heading}"'):
            federation(file, changes)
    with pytest.raises(InputError, match=f'data.group-column = "{heading}"'):
        describe(tmp_path, rows)

    grouped = federation(file, {"data.group-column": heading})
    train = np.concatenate([holding.train for holding in grouped.clients.values()])
    assert not set(train // 30) & set(grouped.test // 30)
    assert features(federation(file, {"data.group-column": "none"})) == FEATURES
    lenient = federation(file, {"data.strict": False})
    assert features(lenient) == FEATURES
    assert "both trained and tested on" in " ".join(lenient.caveats)


@pytest.mark.parametrize("constant", ["label", "age"])
def test_names_under_any_heading_are_known_by_their_rows(constant, tmp_path):
    rows = visits({"child": name_of}, count=36)
    assert "child" in features(federation(write_csv(tmp_path / "towns.csv", rows)))
    for number, row in enumerate(rows):
        row[constant] = rows[number - number % 8][constant]
    with pytest.raises(InputError, match='group-column = "child"'):
        federation(write_csv(tmp_path / "rows.csv", rows))


def test_names_that_are_another_in_each_row_need_no_key(tmp_path):
    parts = {
        "first_name": lambda patient: name_of(patient % 10),
        "last_name": lambda patient: name_of(patient // 10),
        "drug_name": lambda patient: ("aspirin", "heparin", "statin", "none")[patient % 4],
    }
    found = federation(write_csv(tmp_path / "rows.csv", visits(parts, count=150, each=1)))
    assert set(features(found)) == {*FEATURES, "drug_name"}


@pytest.mark.parametrize("heading", ["drug_name", "hospital_name", "name"])
def test_the_name_of_something_else_is_a_feature_once_it_is_listed(heading, tmp_path):
    rows = visits({heading: lambda row: ("Alpha", "Beta", "Gamma", "Delta")[row % 4]}, 150, 1)
    file = write_csv(tmp_path / "rows.csv", rows)
    listed = {"data.category-columns": heading}
    with pytest.raises(InputError, match=r"list it in data\.category-columns"):
        federation(file)
    assert heading in features(federation(file, listed))
    assert "Gamma" in describe(tmp_path, rows, own=listed)


def test_the_server_cannot_list_a_name_for_a_site(tmp_path):
    rows = visits({"name": name_of})
    asked = {"data.category-columns": "name", "data.strict": False}
    assert "Zq" not in describe(tmp_path, rows, asked)
    declared = {"data.columns": [{"name": "name", "categories": [name_of(0)]}]}
    with pytest.raises(InputError, match="'name', which names patients"):
        describe(tmp_path, rows, asked | declared)


def test_groups_that_divide_a_patient_are_noticed(tmp_path):
    rows = visits({"lesion": str, "name": lambda lesion: name_of(lesion // 3)})
    found = federation(write_csv(tmp_path / "rows.csv", rows), {"data.group-column": "lesion"})
    assert features(found) == FEATURES
    assert "several groups share a value of 'name'" in " ".join(found.notes)


@pytest.mark.parametrize(
    ("columns", "count", "changes"),
    [
        ({"patient_id": str, "patient_name": name_of}, 60, {}),
        ({"name": name_of}, 9, {"data.group-column": "name", "partition.scheme": "iid"}),
    ],
)
def test_no_name_is_in_the_run_folder_or_the_model_card(columns, count, changes, tmp_path):
    file = write_csv(tmp_path / "rows.csv", visits(columns, count, each=480 // count))
    run(file, tmp_path / "out" / "run", changes | {"rounds": 1, "partition.clients": 3})
    api.publish(tmp_path / "out" / "run", tmp_path / "out" / "card", anonymous=True)
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert {"model.safetensors", "report.html", "model-card.md"} <= {path.name for path in files}
    names = [name_of(patient).lower().encode() for patient in range(count)]
    for path in files:
        content = path.read_bytes().lower()
        assert not any(name in content for name in names), path
