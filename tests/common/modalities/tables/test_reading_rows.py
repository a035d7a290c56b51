"""A table reads the same however it was saved, or is refused with the cause."""

import json
import re

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from row_files import federation, patients, reviews, without, write_csv

from fedmeadow.common.data.files import frame
from fedmeadow.common.data.reading import USUAL
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.kinds import kind_of
from fedmeadow.common.modalities.rows.cells.numbers import Numerals, Texts

ROWS = patients(60)


def understood(source, changes=None):
    pool = federation(source, changes).pool
    inputs = pool.inputs(np.arange(len(pool.labels)))
    return np.nan_to_num(inputs, nan=-7).tolist(), pool.labels.tolist(), pool.site_numbers.tolist()


EXPECTED = (
    [
        [
            float(row["age"]),
            float(np.float32(row["dose"] or -7)),
            float(row["smoker"] == "yes"),
            ["cardiac", "general", "surgery"].index(row["ward"]),
        ]
        for row in ROWS
    ],
    [int(row["label"] == "well") for row in ROWS],
    [number % 3 for number in range(len(ROWS))],
)


def as_text(rows=ROWS, separator=","):
    return "".join(separator.join(cells) + "\n" for cells in [rows[0], *(r.values() for r in rows)])


def changed(heading, change, rows=ROWS):
    return [row | {heading: change(row[heading], n)} for n, row in enumerate(rows)]


def saved(tmp_path, text, name="rows.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


COMMAS = changed("dose", lambda cell, _: cell.replace(".", ","))
FORMS = {
    "plain": as_text(),
    "semicolons and decimal commas": as_text(COMMAS, ";"),
    "quoted decimal commas": as_text(changed("dose", lambda cell, _: f'"{cell}"', COMMAS)),
    "tabs": as_text(separator="\t"),
    "windows": "\ufeffsep=,\r\n" + as_text().replace("\n", "\r\n") + "\x1a",
    "title": "Ward survey,,,,,\nLabel,version 2\n\n" + as_text(),
    "empty rows": as_text().replace("north\n", "north\n\n,,,,,\n  \n"),
    "comments": "# exported\n" + as_text() + "# end\n",
    "headings again": as_text(ROWS[:30]) + as_text(ROWS[30:]),
    "trailing separators": as_text().replace("east\n", "east,,\n"),
    "padding": as_text(separator=" , "),
    "marks of a gap": as_text(
        changed("dose", lambda cell, n: cell or ("NA", "?", "n/a", "#DIV/0!", "-", "NULL")[n % 6])
    ),
    "yes and no": as_text(
        changed("smoker", lambda c, n: (c.upper(), c[0], str(c == "yes"), f"{c == 'yes':d}")[n % 4])
    ),
    "case": as_text(changed("ward", lambda cell, n: cell.title() if n % 2 else cell)),
    "leading zeros": as_text(changed("age", lambda cell, _: f"0{cell}")),
    "kept as text": as_text(changed("age", lambda cell, _: f'="{cell}"')),
    "exponents": as_text(changed("age", lambda cell, _: f"{int(cell):.2E}")),
    "a unit": as_text(changed("dose", lambda cell, _: cell and f"{cell} mg")),
    "column order": as_text([dict(reversed(row.items())) for row in ROWS]),
    "an index": as_text([{"": str(n)} | row for n, row in enumerate(ROWS)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_csv_file_reads_as_its_values(form, tmp_path):
    assert understood(saved(tmp_path, FORMS[form])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings(encoding, tmp_path):
    text = as_text().replace("cardiac", "cärdiac")
    assert understood(saved(tmp_path, text, encoding=encoding)) == EXPECTED


def typed(row):
    dose = float(row["dose"]) if row["dose"] else None
    return row | {"age": int(row["age"]), "dose": dose, "smoker": row["smoker"] == "yes"}


def workbook(rows=ROWS):
    book = openpyxl.Workbook()
    book.active.append(["A title"])
    book.active.append([])
    for cells in [list(rows[0]), *(typed(row).values() for row in rows)]:
        book.active.append([None, *cells])
    return book


def test_parquet_json_lines_and_excel(tmp_path):
    pq.write_table(pa.Table.from_pylist(list(map(typed, ROWS))), tmp_path / "rows.parquet")
    saved(tmp_path, "\n".join(json.dumps(typed(row)) for row in ROWS), "rows.jsonl")
    book = workbook()
    book.create_sheet("Read me", 0).append(["Collected in 2020"])
    book.save(tmp_path / "rows.xlsx")
    for name in ("rows.parquet", "rows.jsonl", "rows.xlsx"):
        assert understood(tmp_path / name) == EXPECTED


def test_excel_merged_cells_formulas_and_sheets(tmp_path):
    rows, file = sorted(ROWS, key=lambda row: row["site"]), tmp_path / "rows.xlsx"
    book = workbook(rows)
    book.active.merge_cells("G4:G23")
    book.save(file)
    assert understood(file)[2] == [0] * 20 + [1] * 20 + [2] * 20
    book.copy_worksheet(book.active)
    book.save(file)
    with pytest.raises(InputError, match="a table in each of the sheets"):
        federation(file)
    book.active["B5"] = "=B4+1"
    book.save(file)
    with pytest.raises(InputError, match="row 5: the formula in B5 has no stored result"):
        federation(file)


def at(row, cell):
    return lambda own, number: cell if number == row else own


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "Title\n\n" + as_text(changed("age", at(9, "old"), changed("ward", at(2, '"a\nb"')))),
            "line 14: the column 'age' holds 'old', which is no number",
        ),
        (as_text(changed("dose", at(0, "inf"))), "line 2: the column 'dose' holds 'inf'"),
        (as_text(changed("dose", at(0, "3 g"))), "line 2: the column 'dose' holds '3 g'"),
        (as_text(changed("dose", at(4, "01.Mai"))), "line 6: the column 'dose' holds '01.Mai'"),
        (as_text(changed("dose", at(4, "1,5"))), "line 6: more cells than headings"),
        (as_text(changed("label", at(4, "NA"))), "line 6: 'NA' is no label"),
        (as_text(changed("ward", at(4, '"open'))), "line 6: a double quote is not closed"),
        (
            as_text(changed("ward", at(4, '"open'), changed("ward", at(8, 'shut"')))),
            "line 6: a double quote is not closed",
        ),
        (as_text() + "Total,250,,,ill,east\n", "line 62: 'Total' is no example"),
        (as_text().replace("site", "Label"), "has two columns 'Label'"),
        (as_text().replace("label", "dx"), "no column 'label'. Name one with data.label-column"),
        (as_text(changed("label", lambda _, n: f"{n}.5")), "no column of classes"),
        (
            as_text(changed("age", lambda c, _: f"1.{c}0", without(ROWS, "dose")), ";"),
            "data.decimal",
        ),
        (as_text().split("\n")[0], "has headings, and no rows"),
        ("", "is empty"),
        ("text,label,site\n,good,east\n,bad,west\n", "The column 'text' of"),
    ],
)
def test_a_fault_is_named(text, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        federation(saved(tmp_path, text))


def test_a_stray_word_can_be_declared_missing_or_tolerated(tmp_path):
    file = saved(tmp_path, as_text(changed("dose", at(3, "refused"))))
    assert understood(file, {"data.missing": ["Refused"]}) == EXPECTED
    assert understood(file, {"data.strict": False}) == EXPECTED
    assert "line 5" in federation(file, {"data.strict": False}).caveats[0]


def test_thousands_follow_the_decimals_of_the_file_or_the_key(tmp_path):
    rows = changed("age", lambda cell, _: f"1.{cell}0", COMMAS)
    expected = [1000 + 10 * int(row["age"]) for row in ROWS]
    assert [row[0] for row in understood(saved(tmp_path, as_text(rows, ";")))[0]] == expected
    file = saved(tmp_path, as_text(without(rows, "dose"), ";"))
    assert [row[0] for row in understood(file, {"data.decimal": ","})[0]] == expected


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([".,", ",.", " ,", "'."])
)
def test_grouped_digits_give_back_their_numbers(cents, marks):
    written = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    numerals = Numerals(Texts(pa.array(written)), slice(None), np.ones(len(written), bool))
    assert {mark for mark, cells in numerals.shows.items() if cells.any()} == {marks[1]}
    assert numerals.values(marks[1]).tolist() == [cent / 100 for cent in cents]


def test_codes_keep_their_leading_zeros(tmp_path):
    rows = [
        row | {"zip": ("01067", "10115")[n % 2], "site": f"0{n % 3}"} for n, row in enumerate(ROWS)
    ]
    pool = federation(write_csv(tmp_path / "rows.csv", rows)).pool
    assert set(pool.spec.inputs.columns[-1].categories) == {"01067", "10115"}
    assert pool.sites == ["00", "01", "02"]


def test_without_headings_the_columns_are_numbered(tmp_path):
    file = saved(tmp_path, as_text().split("\n", 1)[1], "rows.data")
    assert understood(file, {"data.label-column": 5, "data.site-column": 6}) == EXPECTED


def test_files_named_for_splits_are_matched_by_their_headings(tmp_path):
    write_csv(tmp_path / "train.csv", ROWS[:45])
    write_csv(tmp_path / "test.csv", [dict(reversed(row.items())) for row in ROWS[45:]], ";")
    assert understood(tmp_path) == EXPECTED
    assert federation(tmp_path).test.tolist() == list(range(45, 60))
    write_csv(tmp_path / "test.csv", without(ROWS[45:], "age"))
    with pytest.raises(InputError, match=r"test\.csv has no column 'age'"):
        federation(tmp_path)
    write_csv(tmp_path / "test.csv", without(ROWS[45:], "label"))
    assert "test.csv, since it has no labels." in federation(tmp_path).notes[0]


def test_the_limit_on_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(frame, "MOST_ROWS", 59)
    with pytest.raises(InputError, match="more than 59 rows"):
        federation(write_csv(tmp_path / "rows.csv", ROWS))


def test_a_table_texts_and_a_manifest_are_told_apart(tmp_path):
    texts = [row["text"] for row in reviews(60)]
    (tmp_path / "scan7.png").touch()
    kinds = {
        "table": [ROWS, [row | {"remarks": text} for row, text in zip(ROWS, texts, strict=True)]],
        "text": [reviews(), [{"id": n, "said": t, "label": n % 2} for n, t in enumerate(texts)]],
        "images": [[{"file": "a/1.jpg", "age": 3, "label": 0}], [{"scan": "scan7", "label": 0}]],
    }
    for kind, tables in kinds.items():
        for number, rows in enumerate(tables):
            assert kind_of(str(write_csv(tmp_path / f"{kind}{number}.csv", rows)), USUAL) == kind


def test_the_key_for_decimals_leaves_stored_numbers_alone(tmp_path):
    rows = [typed(row) | {"dose": 1.125 + n % 3} for n, row in enumerate(ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    assert understood(file, {"data.decimal": ","})[0][0][1] == 1.125
