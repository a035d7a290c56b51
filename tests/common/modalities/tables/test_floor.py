"""No figure in a site's report on its columns stands for fewer than five patients."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from row_files import by_site, federation, patients, run, write_csv

from fedmeadow import api
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site_info import describe_site
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.models.spec import networks_of
from fedmeadow.strategies.experiment import make_experiment

TABLE = make_experiment(read_tables(None, {"data.kind": "table"}))


def report(folder, columns, rows_each=1):
    """Return a site's report on these columns, which have a cell for each training patient."""
    count = len(next(iter(columns.values())))
    rows = [
        {"patient_id": number, "label": "ab"[number % 2], "split": "train"}
        | {heading: cells[number] for heading, cells in columns.items()}
        for number in range(count)
        for _ in range(rows_each)
    ]
    return report_on(folder, rows)


def report_on(folder, rows):
    tested = rows[0] | {"patient_id": "tested", "split": "test"}  # or a fifth would be held out
    file = write_csv(folder / "site.csv", [*rows, tested])
    site = SiteSettings(name="east", data=str(file), state=str(folder))
    info, _ = describe_site(site, TABLE)
    return {column.name: column for column in info.inputs.columns}


def cells(*counted):
    """Return 100 cells: so many of each value, and the first value for the rest."""
    usual, *others = counted
    listed = [value for value, count in others for _ in range(count)]
    return [usual] * (100 - len(listed)) + listed


RARE = {
    "a rare yes": lambda count: cells("no", ("yes", count)),
    "a rare no": lambda count: cells("Y", ("N", count)),
    "0 and 1": lambda count: cells(0, (1, count)),
    "1 and 2": lambda count: cells(1, (2, count)),
    "a rare dose": lambda count: cells(0, (2.5, count)),
    "a rare middle": lambda count: cells(0, (2, 40), (1, count)),
    "a rare category": lambda count: cells("Y", ("N", 40), ("C", count)),
    "a gap in numbers": lambda count: cells(7, (9, 40), ("", count)),
    "a gap in categories": lambda count: cells("left", ("right", 40), ("", count)),
    "a rare value": lambda count: cells("", (71.5, count)),
    "a rare word": lambda count: cells("", ("seen", count)),
}


@pytest.mark.parametrize("rows_each", [1, 8])
@pytest.mark.parametrize("kind", RARE)
@pytest.mark.sampled
def test_the_report_is_the_same_for_one_to_four_patients(kind, rows_each, tmp_path):
    """Then no subtraction from any figure can tell how many there are."""
    reports = [report(tmp_path, {"x": RARE[kind](count)}, rows_each) for count in (1, 2, 4)]
    assert reports[0] == reports[1] == reports[2]
    assert report(tmp_path, {"x": RARE[kind](5)}, rows_each) != reports[0]


def test_a_category_of_few_patients_with_many_rows_is_not_named(tmp_path):
    ward = report(tmp_path, {"ward": cells("general", ("leprosy", 4), ("burns", 5))}, 8)["ward"]
    assert ward.categories == {"burns": 40, "general": 760}


def test_a_rare_answer_is_not_what_the_other_answers_columns_leave(tmp_path):
    def as_columns(rare):
        wards = cells("a", ("b", 40), ("c", rare))
        return {name: [int(ward == name) for ward in wards] for name in "abc"}

    assert report(tmp_path, as_columns(1)) == report(tmp_path, as_columns(3))


def test_one_patients_extreme_value_is_in_no_sum(tmp_path):
    incomes = [30_000 + 117 * (number % 60) + 0.5 for number in range(99)]
    reports = [report(tmp_path, {"income": [*incomes, last]}) for last in (8e6, 9e8)]
    assert reports[0] == reports[1]
    total, _ = reports[0]["income"].sums
    assert total / 100 == pytest.approx(np.mean(incomes), rel=0.01)


def test_a_mean_is_not_that_of_the_patient_with_most_rows(tmp_path):
    rows = [
        {"patient_id": min(number, 9), "weight": 60.5 + min(number, 9), "label": "ab"[number % 2]}
        for number in range(500)
    ]
    assert report_on(tmp_path, [row | {"split": "train"} for row in rows])["weight"].sums is None


def test_the_order_of_the_categories_is_not_that_of_the_patients(tmp_path):
    ward = report(tmp_path, {"ward": cells("surgery", ("burns", 50))})["ward"]
    assert list(ward.categories) == ["burns", "surgery"]


@given(
    values=st.sampled_from([(0, 1, ""), (1, 2, 3, ""), ("a", "b", "c", "d", "")]),
    counts=st.lists(st.integers(0, 14), min_size=5, max_size=5),
    rows_each=st.integers(1, 3),
)
def test_no_count_that_can_be_worked_out_is_small(values, counts, rows_each, tmp_path_factory):
    column = [values[0]] * 2
    for value, count in zip(values, counts, strict=False):
        column += [value] * count
    shown = report(tmp_path_factory.mktemp("site"), {"x": column}, rows_each)["x"]
    found = [shown.known, shown.missing, *shown.categories.values()]
    if shown.known:
        found.append(rows_each * len(column) - shown.known)
    if shown.categories:
        found.append(shown.known - sum(shown.categories.values()))
    if shown.sums:
        powers = np.vander([values[0], values[1], 3], increasing=True).T
        found += np.linalg.solve(powers, [shown.known, *shown.sums]).round().tolist()
    assert all(count == 0 or count >= 5 * rows_each for count in found)
    assert all(Counter(column)[name] >= 5 for name in shown.categories)


def with_finding(usual, rare, seed=0):
    """At each site, the finding makes four patients ill who would otherwise be well."""
    rows = [row | {"finding": usual} for row in patients(300, seed)]
    for site in {row["site"] for row in rows}:
        young = [row for row in rows if row["site"] == site and int(row["age"]) < 45]
        for row in young[:4]:
            row |= {"finding": rare, "label": "ill"}
    return rows


@pytest.mark.parametrize("answers", [("no", "yes"), (1, 0), (1, 2), (0, 500), (0, 0.002)])
def test_a_finding_that_is_rare_at_every_site_stays_a_feature_on_a_fair_scale(answers, tmp_path):
    rows = with_finding(*answers)
    found = federation(by_site(tmp_path, rows))
    columns = found.pool.spec.inputs.columns
    stored = torch.from_numpy(found.pool.inputs(np.arange(len(rows))))
    place = sum(column.inputs for column in columns[:2])
    inputs = networks_of(found.pool.spec).preprocessing()(stored)[:, place].abs()
    assert columns[2].name == "finding"
    assert inputs.median() < 0.3
    assert (inputs > 4).sum() == 12
    assert found.caveats == []


@pytest.mark.parametrize("answers", [("no", "yes"), ("absent", "present")])
def test_a_rare_and_decisive_finding_is_learnt(answers, tmp_path):
    usual, rare = answers
    run(by_site(tmp_path / "sites", with_finding(usual, rare)), tmp_path / "run")
    young = [row for row in patients(200, 1) if int(row["age"]) < 45]
    chances = {}
    for answer in answers:
        file = write_csv(tmp_path / "new.csv", [row | {"finding": answer} for row in young])
        predicted = api.predict(tmp_path / "run", file, probabilities=True)
        chances[answer] = np.mean([row["p_ill"] for row in predicted])
    assert chances[rare] > chances[usual] + 0.2


def test_sites_too_small_for_either_answer_keep_the_column(tmp_path):
    sites = [f"site-{number}" for number in range(7)]
    rows = [row | {"sex": 1 + number % 2} for number, row in enumerate(patients(56, sites=sites))]
    columns = {
        column.name: column
        for column in federation(by_site(tmp_path, rows)).pool.spec.inputs.columns
    }
    assert 0.3 < columns["sex"].scale < 3
    assert 0.3 < columns["smoker"].scale < 1
