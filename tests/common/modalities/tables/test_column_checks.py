"""A fault in a column is put right or refused, and the refusal's own line settles it."""

import re
import tomllib

import numpy as np
import pytest
from row_files import by_site, federation, patients, settings, without, write_csv
from sklearn.datasets import load_iris, load_wine

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import ColumnError
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.common.modalities.tables.floor import Floor
from fedmeadow.common.modalities.tables.source import TableSource
from fedmeadow.common.modalities.tables.spec import ColumnSummary
from fedmeadow.common.notices import Notices
from fedmeadow.strategies.experiment import make_experiment

RNG = np.random.default_rng(0)
ROWS = [
    row
    | {
        "weight": round(RNG.normal(78, 15), 1),
        "temperature": round(RNG.normal(37, 0.7), 1),
        "creatinine": round(RNG.lognormal(0, 0.5), 2),
        "sex": "FM"[RNG.integers(2)],
        "diabetes": int(RNG.integers(2)),
    }
    for row in patients(240)
]
REGRESSION = {"data.task": "regression"}
MEASURED = [row | {"label": round(row["weight"] / 10 + RNG.normal(), 3)} for row in ROWS]
UNITS = {
    "creatinine": lambda cell: round(cell * 88.4),
    "weight": lambda cell: round(cell * 2.20462, 1),
    "temperature": lambda cell: round(cell * 1.8 + 32, 1),
    "age": lambda cell: int(cell) + 1000,
}
CODES = {
    "sex": lambda cell: cell.replace("F", "K"),
    "diabetes": lambda cell: cell + 1,
}


def at_west(heading, change, rows=ROWS):
    return [row | {heading: change(row[heading])} if row["site"] == "west" else row for row in rows]


def with_column(heading, cell, rows=ROWS):
    return [row | {heading: cell(number, row)} for number, row in enumerate(rows)]


def is_ill(row):
    return row["label"] == "ill"


def refusal(source, changes=None):
    with pytest.raises(ColumnError) as caught:
        federation(source, changes)
    return str(caught.value)


def offered_mapping(text):
    return tomllib.loads(re.search(r"data\.(mapping = \[.*?\}\])", text)[1])["mapping"]


def offered_entry(text):
    return [
        tomllib.loads("entry = " + re.search(r"add (\{.*\}) to data.columns", text)[1])["entry"]
    ]


@pytest.mark.parametrize("heading", UNITS | CODES)
@pytest.mark.sampled
def test_a_site_with_other_units_or_codes_is_refused_with_two_ways_on(heading, tmp_path):
    rows = at_west(heading, (UNITS | CODES)[heading])
    for source in (write_csv(tmp_path / "rows.csv", rows), by_site(tmp_path / "sites", rows)):
        text = refusal(source)
        assert re.match(f"The column '{heading}' .* at west", text)
        assert not federation(source, {"data.mapping": offered_mapping(text)}).caveats
    assert not federation(source, {"data.columns": offered_entry(text)}).caveats


def test_only_a_strict_new_run_is_refused(tmp_path):
    file = write_csv(tmp_path / "rows.csv", at_west("weight", UNITS["weight"]))
    assert "another scale" in federation(file, {"data.strict": False}).caveats[0]
    resumed = build_federation(make_experiment(read_tables(None, settings(file))), as_0_3=True)
    assert "another scale" in resumed.caveats[0]
    assert "weight" in refusal(file, {"data.columns": [{"name": "age", "differs": True}]})


def test_a_target_in_another_unit_is_refused(tmp_path):
    sites = by_site(tmp_path, at_west("label", lambda cell: cell * 2.54, MEASURED))
    text = refusal(sites, REGRESSION)
    assert "'label' is on another scale at west" in text
    assert not federation(sites, REGRESSION | {"data.mapping": offered_mapping(text)}).caveats
    assert not federation(sites, REGRESSION | {"data.columns": offered_entry(text)}).caveats


@pytest.mark.parametrize(
    "rows",
    [
        at_west("age", lambda age: int(age) + 20),
        at_west("creatinine", lambda cell: 2 * cell),
        at_west("sex", lambda _: "F"),
        at_west("diabetes", lambda _: 1),
        with_column("country", lambda _, row: row["site"].upper()),
        with_column("doctor", lambda number, row: f"{row['site']} {number % 2}"),
        with_column("time", lambda number, _: number * 7 % 24),
    ],
)
def test_sites_may_differ_as_real_ones_do(rows, tmp_path):
    assert not federation(write_csv(tmp_path / "rows.csv", rows)).caveats


def test_a_number_that_a_site_writes_for_all_is_missing_wherever_it_stands(tmp_path):
    rows = at_west("weight", lambda _: 0)
    rows[0] = rows[0] | {"weight": 0}
    file = write_csv(tmp_path / "rows.csv", rows)
    found = federation(file)
    place = [column.name for column in found.pool.spec.inputs.columns].index("weight")
    gaps = np.isnan(found.pool.inputs(np.arange(len(rows)))[:, place])
    assert gaps.tolist() == [row["weight"] == 0 for row in rows]
    assert found.caveats == ["The column 'weight' is empty at west."]
    real = federation(file, {"data.columns": [{"name": "weight", "real": [0]}]})
    assert real.caveats == ["The column 'weight' is 0 throughout at west."]


@pytest.mark.parametrize(
    ("heading", "cell", "rows", "changes"),
    [
        ("discharge", lambda _, row: "morgue" if is_ill(row) else "home", ROWS, {}),
        ("stay", lambda number, row: number / 241 + is_ill(row), ROWS, {}),
        ("cause", lambda number, row: "abc"[number % 2] * is_ill(row), ROWS, {}),
        ("followup_days", lambda number, _: number * 37 % 101, ROWS, {}),
        ("time", lambda number, row: number * 37 % 101 + 50 * (not is_ill(row)), ROWS, {}),
        ("bill", lambda number, row: row["label"] * 9 + number % 3 / 10, MEASURED, REGRESSION),
        ("severe", lambda _, row: int(row["label"] > 8), MEASURED, REGRESSION),
        (
            "review",
            lambda number, row: number % 17 if row["label"] > 8 else "",
            MEASURED,
            REGRESSION,
        ),
        (
            "insulin",
            lambda _, row: "yes" if row["diabetes"] else "no",
            without(ROWS, "label"),
            {"data.label-column": ["smoker", "diabetes"]},
        ),
    ],
)
def test_a_column_that_gives_the_label_away_is_refused(heading, cell, rows, changes, tmp_path):
    file = write_csv(tmp_path / "rows.csv", with_column(heading, cell, rows))
    text = refusal(file, changes)
    assert f'data.drop-columns = ["{heading}"]' in text
    kept = federation(file, changes | {"data.columns": offered_entry(text)})
    assert heading in [column.name for column in kept.pool.spec.inputs.columns]


def test_what_one_site_gives_away_is_refused_also_under_privacy(tmp_path):
    def seen(number, row):
        return int(is_ill(row)) if row["site"] == "west" else number % 2

    file = write_csv(tmp_path / "rows.csv", with_column("seen", seen))
    assert "'seen' at west alone tells" in refusal(file)
    private = {"privacy.secure": True, "data.columns": [{"name": "seen", "range": [0, 1]}]}
    assert "'seen' alone tells" in refusal(file, private)


def test_a_trait_of_a_patient_with_many_rows_gives_nothing_away(tmp_path):
    people = with_column("who", lambda number, _: f"p{number}", ROWS[:40])
    visits = with_column("dose", lambda number, _: number * 37 % 101 / 8, 10 * people)
    found = federation(write_csv(tmp_path / "rows.csv", visits), {"data.group-column": "who"})
    assert "alone tells" not in " ".join(found.caveats)


@pytest.mark.parametrize("load", [load_iris, load_wine])
def test_separable_classes_give_nothing_away(load, tmp_path):
    table = load(as_frame=True).frame.rename(columns={"target": "label"})
    table["site"] = np.arange(len(table)) % 3
    table.to_csv(tmp_path / "rows.csv", index=False)
    spec = federation(tmp_path / "rows.csv").pool.spec.inputs
    for _, one_class in table.groupby("label"):
        assert len(read_new(one_class.to_dict("records"), spec, tmp_path)[0]) == len(one_class)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return federation(write_csv(tmp_path_factory.mktemp("t") / "rows.csv", ROWS)).pool.spec.inputs


def read_new(rows, spec, folder, **keys):
    file = str(write_csv(folder / "new.csv", rows))
    notices = Notices()
    _, inputs = TableSource.read_unlabelled(file, spec, Data.model_validate(keys), notices)
    return inputs, notices.texts()


@pytest.mark.parametrize("heading", UNITS | CODES)
def test_new_rows_with_other_units_or_codes_are_refused(heading, spec, tmp_path):
    mixed = at_west(heading, (UNITS | CODES)[heading])
    with pytest.raises(ColumnError, match=f"at west, the column '{heading}'"):
        read_new(mixed, spec, tmp_path)
    west = without(mixed[2::3], "site")
    with pytest.raises(ColumnError, match=f"the column '{heading}'") as caught:
        read_new(west, spec, tmp_path)
    assert not read_new(west, spec, tmp_path, mapping=offered_mapping(str(caught.value)))[1]
    together, _ = read_new(west, spec, tmp_path, columns=offered_entry(str(caught.value)))
    alone, _ = read_new(west[:1], spec, tmp_path)
    np.testing.assert_array_equal(alone, together[:1])


def test_a_few_odd_rows_among_others_are_answered(spec, tmp_path):
    rows = [ROWS[0] | {"weight": 78_000, "ward": "new"}, *ROWS[1:20]]
    assert len(read_new(rows, spec, tmp_path)[0]) == 20


def test_no_code_of_few_patients_is_counted():
    def codes(*counts):
        numbers = np.repeat(np.arange(len(counts)), counts).astype(float)
        floor = Floor(np.arange(len(numbers)), 5)
        blank = ColumnSummary(name="grade", holds="numbers")
        return floor.report([(blank, floor.of_numbers(numbers))])[0].codes

    assert codes(9, 8, 7, 6, 5) == {"0": 9, "1": 8, "2": 7, "3": 6, "4": 5}
    assert codes(9, 21, 7, 2) == {"0": 5, "1": 29, "2": 5}
    assert codes(9, 8, 7, 6, 3, 3) == {}


@pytest.mark.parametrize(
    "written",
    [
        {"Female": "F", "Male": "M"},
        {"sex_f": "F", "sex_m": "M"},
        {"weiblich": "F", "männlich": "M"},
        {"mujer": "F", "hombre": "M"},
    ],
)
def test_the_offered_codes_are_paired_by_their_spelling_or_their_shares(written, tmp_path):
    words = {usual: word for word, usual in written.items()}
    rows = with_column("sex", lambda number, _: "M" if number % 4 == 0 else "F")
    text = refusal(write_csv(tmp_path / "rows.csv", at_west("sex", words.get, rows)))
    assert offered_mapping(text)[0]["values"] == written
    assert "a guess" in text


def test_a_column_that_is_asked_for_as_categories_may_tell_the_label_with_a_caveat(tmp_path):
    rows = with_column("chromosome", lambda n, row: ("XY" if is_ill(row) else "12")[n % 2])
    file = write_csv(tmp_path / "rows.csv", rows)
    [caveat] = federation(file, {"data.category-columns": ["chromosome"]}).caveats
    assert "'chromosome' alone tells the label" in caveat
    declared = [{"name": "chromosome", "type": "category", "categories": [*"12XY"]}]
    assert "alone tells the label" in refusal(file, {"data.columns": declared})
