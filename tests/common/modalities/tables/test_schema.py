"""A column's values decide how it is read, and `data.columns` overrides them."""

import json

import numpy as np
import pytest
from row_files import federation, write_csv

from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site_info import describe_site
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.strategies.experiment import make_experiment

COUNT = 200
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=COUNT).round(2)
FORTY_VALUES = RNG.integers(18, 58, COUNT)
SPARSE = RNG.choice(np.arange(200_000, 900_000), COUNT, replace=False)
DEALT = {"partition.scheme": "iid", "partition.clients": 2}


def drawn(*cells):
    return np.random.default_rng(1).choice(cells, COUNT).tolist()


def rows_with(cells, heading="c"):
    return [{heading: cell, "x": NOISE[n], "label": n % 2} for n, cell in enumerate(cells)]


def read(folder, cells, heading="c", changes=None):
    return federation(
        write_csv(folder / "t.csv", rows_with(cells, heading)), DEALT | (changes or {})
    )


def column_of(found, heading="c"):
    return next((c for c in found.pool.spec.inputs.columns if c.name == heading), None)


def encoded(found):
    return found.pool.inputs(np.arange(len(found.pool.labels)))[:, 0]


def entry(**stated):
    return {"data.columns": [{"name": "c", **stated}]}


def at_two_sites(folder, east, west, changes=None, separator=","):
    write_csv(folder / "east.csv", rows_with(east))
    write_csv(folder / "west.csv", rows_with(west)[::-1], separator)
    return federation(folder, changes)


@pytest.mark.parametrize(
    ("heading", "cells", "kind"),
    [
        ("body mass index", FORTY_VALUES, "number"),
        ("NO", FORTY_VALUES, "number"),
        ("platelet number", SPARSE, "number"),
        ("income", np.sort(SPARSE), "number"),
        ("lines of code", FORTY_VALUES, "number"),
        ("age", [f"{age:03}" for age in FORTY_VALUES], "number"),
        ("diagnosis_code", drawn(*range(1, 13)), "category"),
        ("admission_type_id", drawn(*range(1, 7)), "category"),
        ("icd9", drawn("250.01", "428", "414.8"), "category"),
        ("c", drawn("038", "250", "428"), "category"),
        ("c", drawn("Checked", "Unchecked"), "yes-no"),
        ("c", drawn("1 year", "2 years", "3 years"), "category"),
        ("c", RNG.permutation(COUNT), None),
        ("index", [*range(120), *range(80)], None),
        ("record number", SPARSE, None),
        ("visit_id", SPARSE, None),
        ("c", [f"A{number}" for number in SPARSE], None),
    ],
)
def test_the_values_decide_the_type(heading, cells, kind, tmp_path):
    found = read(tmp_path, cells, heading, {"data.group-column": "none"})
    column = column_of(found, heading)
    assert (column and column.type) == kind
    assert (heading in dict(found.pool.spec.inputs.left_out)) == (kind is None)


@pytest.mark.parametrize(
    "names",
    [
        ("1", "2", "X", "Y"),
        ("E", "N", "NO", "SO"),
        ("038", "38", "250", "250.0"),
        ("Rh C", "Rh c", "Rh D"),
        ("AA", "Aa", "aa"),
    ],
)
def test_different_categories_stay_apart(names, tmp_path):
    cells = drawn(*names)
    found = read(tmp_path, cells, changes={"data.category-columns": "c"})
    categories = column_of(found).categories
    assert [categories[int(place)] for place in encoded(found)] == cells


@pytest.mark.parametrize(
    ("cells", "count", "said"),
    [
        (drawn("left", "Left ", "right"), 2, "'Left' and 'left'"),
        (drawn("M", "m", "F", "f"), 2, "'M' and 'm'"),
        (["Rh c", *drawn("Rh C", "Rh D")[1:]], 2, "'Rh C' and 'Rh c'"),
    ],
)
def test_spellings_become_one_where_that_is_safe(cells, count, said, tmp_path):
    found = read(tmp_path, cells)
    assert len(set(encoded(found))) == len(column_of(found).categories) == count
    assert said in " ".join(found.notes)


def test_words_for_one_answer_are_named(tmp_path):
    assert "'1' and 'Y'" in " ".join(read(tmp_path, drawn("Y", "1", "N")).notes)


def test_sites_may_spell_a_category_in_their_own_way(tmp_path):
    changes = {"data.category-columns": "c"}
    found = at_two_sites(tmp_path, drawn("1", "2", "a"), drawn("1.0", "2.0", "A"), changes)
    assert len(set(encoded(found))) == len(column_of(found).categories) == 3
    assert "'1' and '1.0'" in " ".join(found.notes)


def with_code(code, every, others=FORTY_VALUES):
    return [code if n % every == 0 else value for n, value in enumerate(others)]


@pytest.mark.parametrize(
    ("code", "every"), [(-999, 10), ("-9999.00", 10), (999, 3), (99, 10), (-9, 10), (9999, 100)]
)
def test_a_code_far_from_the_other_values_is_missing(code, every, tmp_path):
    found = read(tmp_path, with_code(code, every))
    np.testing.assert_equal(encoded(found), with_code(np.nan, every))
    assert column_of(found).flagged
    assert column_of(found).mean == pytest.approx(38, abs=3)
    assert "read as missing" in " ".join(found.notes + found.caveats)
    kept = read(tmp_path, with_code(code, every), changes=entry(real=[float(code)]))
    np.testing.assert_equal(encoded(kept), with_code(float(code), every))


def test_a_code_among_the_other_values_is_a_value_or_refused(tmp_path):
    balances = SPARSE // 100 - 5000
    assert -999 in encoded(read(tmp_path, with_code(-999, 100, balances)))
    with pytest.raises(InputError, match=r"missing = \[-999\].*real = \[-999\]"):
        read(tmp_path, with_code(-999, 10, balances))
    stated = read(tmp_path, with_code(-999, 10, balances), changes=entry(missing=[-999]))
    assert np.isnan(encoded(stated)).sum() == COUNT / 10


@pytest.mark.parametrize("privacy", [{}, {"privacy.secure": True, "partition.clients": 3}])
def test_percentages_meet_a_range_of_0_to_100(privacy, tmp_path):
    found = read(
        tmp_path, [f"{n} %" for n in FORTY_VALUES], changes=entry(range=[0, 100]) | privacy
    )
    np.testing.assert_equal(encoded(found), FORTY_VALUES)
    assert (column_of(found, "x") is None) == bool(privacy)


@pytest.mark.parametrize(("unit", "factor"), [(" g", 1000), ("", 1)])
def test_sites_never_differ_in_their_unit_silently(unit, factor, tmp_path):
    east = [f"{n} mg" for n in FORTY_VALUES]
    west = [f"{n / factor:.4f}{unit}" for n in FORTY_VALUES]
    with pytest.raises(InputError, match="mg at east, and"):
        at_two_sites(tmp_path, east, west)
    found = at_two_sites(tmp_path, east, west, entry(unit="mg"))
    np.testing.assert_allclose(encoded(found), [*FORTY_VALUES, *FORTY_VALUES[::-1]])
    with pytest.raises(InputError, match="State the column's unit"):
        at_two_sites(tmp_path, east, west, entry(range=[0, 99]) | {"data.only-listed": True})


def test_sites_may_differ_in_their_decimal_mark(tmp_path):
    amounts = [f"{n * 50 + 0.5 * (n % 2):,}".removesuffix(".0") for n in FORTY_VALUES]
    german = [amount.translate(str.maketrans(",.", ".,")) for amount in amounts]
    found = at_two_sites(tmp_path, amounts, german, separator=";")
    expected = [float(amount.replace(",", "")) for amount in amounts]
    assert encoded(found).tolist() == expected + expected[::-1]
    assert column_of(found).decimal == "both"


def test_one_cell_does_not_decide_the_decimal_mark(tmp_path):
    cells = ["980,5", *(f"1.{n}7" for n in FORTY_VALUES[1:])]
    with pytest.raises(InputError, match=r"too few cells show.*data\.decimal"):
        read(tmp_path, cells)
    assert encoded(read(tmp_path, cells, changes=entry(decimal=".")))[1:].max() < 2


def test_an_entry_keeps_a_column_or_leaves_it_out(tmp_path):
    assert column_of(read(tmp_path, range(COUNT), changes=entry(type="number"))).type == "number"
    assert column_of(read(tmp_path, FORTY_VALUES, changes=entry(type="ignore"))) is None
    assert column_of(read(tmp_path, drawn(1, 2, 3), changes=entry(type="category"))).categories
    with pytest.raises(InputError, match="neither yes nor no"):
        read(tmp_path, drawn(1, 2), changes=entry(type="yes-no"))
    with pytest.raises(InputError, match="there is no column 'c'"):
        read(tmp_path, FORTY_VALUES, "d", entry(unit="mg"))


@pytest.mark.parametrize("changes", [{"data.only-listed": True}, {"format": 2}])
@pytest.mark.parametrize("stated", [{}, {"range": [0, 99]}])
def test_only_the_listed_columns_are_used_if_that_is_asked(stated, changes, tmp_path):
    found = read(tmp_path, FORTY_VALUES, changes=entry(**stated) | changes)
    assert [column.name for column in found.pool.spec.inputs.columns] == ["c"]


def described(folder, cells, heading="c", asked=None, own=None):
    file = write_csv(folder / "site.csv", rows_with(cells, heading))
    reading = json.dumps(own or {})
    site = SiteSettings(name="east", data=str(file), state=str(folder), reading=reading)
    experiment = make_experiment(read_tables(None, {"data.kind": "table"} | (asked or {})))
    return describe_site(site, experiment)[0].inputs.columns[0]


def test_a_site_names_no_code_and_no_unit_of_a_few_patients(tmp_path):
    assert described(tmp_path, with_code(-999, 10)).missing_codes == ("-999",)
    assert "999" not in described(tmp_path, with_code(-999, 50)).model_dump_json()
    assert described(tmp_path, with_code("3 mg", 10, [""] * COUNT)).unit == "mg"
    assert described(tmp_path, with_code("3 mg", 50, [""] * COUNT)).unit is None


def test_only_the_site_can_keep_a_column_that_may_name_its_patients(tmp_path):
    names = drawn("Ann", "Bob", "Cy")
    keep = {"data.columns": [{"name": "name", "type": "category"}], "data.strict": False}
    assert described(tmp_path, names, "name", asked=keep).holds == "patients"
    assert "Ann" in described(tmp_path, names, "name", own=keep).categories


def test_under_a_budget_no_row_shows_the_decimal_mark(tmp_path):
    cells = [f"1.{n}7" if n % 2 else f"{n},5" for n in FORTY_VALUES]
    budget = entry(range=[0, 2000]) | {"privacy.epsilon": 4.0, "data.classes": ["0", "1"]}
    with pytest.raises(InputError, match=r"data\.decimal"):
        described(tmp_path, cells, asked=budget)


def test_a_small_site_does_not_make_a_column_an_identifier(tmp_path):
    found = at_two_sites(tmp_path, FORTY_VALUES, np.random.default_rng(2).permutation(40)[:22] + 18)
    assert column_of(found).type == "number"
    assert not np.isnan(encoded(found)).any()


@pytest.mark.parametrize(
    ("code", "others", "is_missing"),
    [
        (-888, FORTY_VALUES, True),
        (7777, FORTY_VALUES, True),
        (-1, FORTY_VALUES, True),
        (9, FORTY_VALUES % 2, True),
        (88, FORTY_VALUES % 5, True),
        (-1, FORTY_VALUES % 2, False),
        (9, FORTY_VALUES % 8, False),
        (77, FORTY_VALUES + 15, False),
    ],
)
def test_other_codes_are_missing_where_they_recur_far_from_the_rest(
    code, others, is_missing, tmp_path
):
    found = read(tmp_path, with_code(code, 11, others))
    np.testing.assert_equal(encoded(found), with_code(np.nan if is_missing else code, 11, others))


@pytest.mark.parametrize("every", [11, 41])
def test_a_code_far_outside_a_declared_range_is_missing(every, tmp_path):
    secure = {"privacy.secure": True, "partition.clients": 3}
    found = read(tmp_path, with_code(-999, every), changes=entry(range=[0, 100]) | secure)
    np.testing.assert_equal(encoded(found), with_code(np.nan, every))


def test_none_beside_only_yes_is_an_answer(tmp_path):
    column = column_of(read(tmp_path, drawn("yes", "none")))
    assert (sorted(column.categories), column.flagged) == (["none", "yes"], False)
