"""Which files of a folder are read, as which split, and that no other goes unnamed."""

import json
import re

import numpy as np
import pytest
import row_files as support
from data_files import notes_of, write_image, write_source
from row_files import patients, write_csv

from fedmeadow.common.data.reading import USUAL
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.rows.which_files import row_files
from fedmeadow.common.modalities.text.source import TextSource
from fedmeadow.common.modalities.text.spec import TextSpec, unpack_texts

THIRD = {"data.label-column": 3}


def federation(source, keys=None):
    return support.federation(source, {"partition.scheme": "auto"} | (keys or {}))


def bare_rows(count):
    return "".join(f"{20 + n * 7 % 43}, {n % 9}.{n}, {'ab'[n % 2]}\n" for n in range(count))


def folder_of(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("adult.data", "adult.test"),
        ("KDDTrain+.txt", "KDDTest+.txt"),
        ("digits.tra", "digits.tes"),
        ("train", "test"),
    ],
)
def test_a_published_split_is_used_and_other_files_are_named(tmp_path, train, test):
    rows = bare_rows(80).splitlines(keepends=True)
    files = {train: "".join(rows[:50]), test: "|1x3 Cross validator\n" + "".join(rows[50:])}
    folder_of(tmp_path, files | {"adult.names": "About.", "Index": "Of files."})
    found = federation(tmp_path, THIRD)
    assert found.test.tolist() == list(range(50, 80))
    assert f"Not read in {tmp_path}: Index, adult.names." in found.notes


def test_a_test_file_beside_a_single_file_is_named(tmp_path):
    folder_of(tmp_path, {"adult.data": bare_rows(50), "adult.test": bare_rows(9)})
    assert "adult.test is not read" in " ".join(federation(tmp_path / "adult.data", THIRD).notes)
    assert row_files(tmp_path, as_0_3=True) == [tmp_path / "adult.data"]


@pytest.mark.parametrize(
    ("held", "read"),
    [
        ("SMSSpamCollection readme", "SMSSpamCollection"),
        ("a.csv a.sav a.csv.gz b.dta raw/c.sav a.json all.zip", "a.csv b.dta"),
        ("a.data a.data.gz a.zip notes.txt", "a.data"),
        ("test/a.json train/a.json all/a.json meta/seed.txt", "test/a.json train/a.json"),
        ("train/good/1.txt train/bad/2.txt README.txt", ""),
    ],
)
def test_the_files_that_are_tables(tmp_path, held, read):
    folder_of(tmp_path, dict.fromkeys(held.split(), ""))
    assert row_files(tmp_path) == [tmp_path / name for name in read.split()]


def test_files_beside_sites_are_named_in_one_line(tmp_path):
    for site in ("north", "south"):
        rows = [{k: v for k, v in row.items() if k != "site"} for row in patients(60)]
        write_csv(tmp_path / f"{site}.csv", rows[site == "north" :: 2])
    folder_of(tmp_path, {"README.md": "", "west.rds": ""})
    assert f"Not read in {tmp_path}: README.md, west.rds." in federation(tmp_path).notes


@pytest.mark.parametrize("kind", ["npz", "parquet"])
def test_files_beside_packed_images_are_named(tmp_path, kind):
    write_source(tmp_path, kind, [0, 1] * 5)
    folder_of(tmp_path, {"more.h5": ""})
    assert "more.h5" in notes_of(tmp_path)


@pytest.mark.parametrize("keys", [{}, {"partition.scheme": "column"}, {"data.kind": "table"}])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("train/a.h5", "It has: train/a.h5. Tables and texts are read from CSV"),
        ("cohort.RData", "cohort.RData is a file of R. Export its table there, with write.csv"),
        ("all.tar.gz", "all.tar.gz is an archive. Unpack it."),
    ],
)
def test_a_refusal_names_the_files_and_the_formats(tmp_path, name, message, keys):
    with pytest.raises(InputError, match=re.escape(message)):
        federation(folder_of(tmp_path, {name: ""}), keys)


def test_a_table_beside_a_figure_is_named_in_the_refusal(tmp_path):
    write_csv(tmp_path / "cohort.csv", patients(60))
    write_image(tmp_path / "figure.png", 0)
    with pytest.raises(InputError, match=r"If cohort\.csv is the data"):
        federation(tmp_path, {"partition.scheme": "iid"})


def test_each_user_of_leaf_is_a_client(tmp_path):
    for split, count in (("train", 20), ("test", 6)):
        examples = {
            user: {
                "x": [[n * 7 % 11 + place / 7, count + n / 3] for n in range(count)],
                "y": [n % 2 for n in range(count)],
            }
            for place, user in enumerate(("w0", "w1", "w2"))
        }
        folder_of(tmp_path, {f"{split}/part.json": json.dumps({"user_data": examples})})
    found = federation(tmp_path)
    assert {name: len(rows.train) for name, rows in found.clients.items()} == dict.fromkeys(
        ("w0", "w1", "w2"), 20
    )
    assert len(found.test) == 18


def redcap_rows(headings):
    rows = []
    for number, row in enumerate(patients(90), start=1):
        smokes, has_chemo = int(row["smoker"] == "yes"), number // 2 % 2
        status = 2 * (number % 5 > 1)
        cells = [number, row["age"], smokes, has_chemo, status, row["label"], 2 - status]
        rows.append(dict(zip(headings.split(), cells, strict=True)))
    return rows


def test_the_status_of_a_form_of_redcap_is_no_feature(tmp_path):
    def features(keys=None):
        return [column.name for column in federation(file, keys).pool.spec.inputs.columns]

    rows = redcap_rows("record_id age habit___1 chemo_complete entry_complete label end_complete")
    file = write_csv(tmp_path / "export.csv", rows)
    assert features() == ["age", "chemo_complete", "habit___1"]
    stated = {"data.columns": [{"name": "entry_complete", "type": "category"}]}
    assert "entry_complete" in features(stated)


def test_a_labelled_export_of_redcap_repeats_its_heading_for_each_form(tmp_path):
    lines = ["Record ID,Age,Habit (choice=Smoking),Complete?,label,Complete?"]
    for number, row in enumerate(patients(90), start=1):
        habit = "Checked" if row["smoker"] == "yes" else "Unchecked"
        status = ("Complete", "Unverified")[number % 3 == 0]
        lines.append(f"{number},{row['age']},{habit},{status},{row['label']},{status}")
    found = federation(folder_of(tmp_path, {"export.csv": "\n".join(lines)}))
    columns = [(column.name, column.yes_no) for column in found.pool.spec.inputs.columns]
    assert columns == [("Age", False), ("Habit (choice=Smoking)", True)]


def test_rows_without_a_label_are_counted_and_not_to_be_removed(tmp_path):
    rows = [row | {"label": row["label"] * (n % 2)} for n, row in enumerate(patients(60))]
    with pytest.raises(InputError, match=r"missing in 30 of 60 rows.*one row a record") as raised:
        federation(write_csv(tmp_path / "export.csv", rows))
    assert "remove" not in str(raised.value)


def test_one_long_text_widens_only_the_rows_that_are_read_with_it(tmp_path):
    rows = support.reviews(30)
    rows[0]["text"] = "word " * 1000
    source = TextSource(str(write_csv(tmp_path / "texts.csv", rows)), USUAL)
    short = source.take(np.arange(1, 30), TextSpec())
    assert unpack_texts(short) == [row["text"] for row in rows[1:]]
    assert short.shape[1] == max(len(row["text"]) for row in rows[1:])
    assert source.take(np.arange(0), TextSpec()).shape == (0, 4096)


def test_a_percentage_in_excel_is_read_as_it_is_shown(tmp_path):
    from openpyxl import Workbook

    book = Workbook()
    book.active.append(["fat", "label"])
    for percent in range(30):
        book.active.append([percent / 100, percent % 2])
        book.active.cell(percent + 2, 1).number_format = "0.0%"
    book.save(tmp_path / "rows.xlsx")
    columns = [{"name": "fat", "range": [0, 100]}]
    keys = {"data.columns": columns, "partition.scheme": "iid", "partition.clients": 1}
    pool = support.federation(tmp_path / "rows.xlsx", keys).pool
    assert pool.inputs(np.arange(30))[:, 0].tolist() == list(range(30))
