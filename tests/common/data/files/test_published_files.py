"""Files as UCI, R, SPSS, Stata, SAS, Weka, REDCap and LEAF write them give their own cells."""

import bz2
import gzip
import json
import lzma
import uuid
import zipfile
from datetime import timedelta

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.data.files import table_text
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.files.parquet_file import ParquetFile
from fedmeadow.common.data.files.read_frame import read_frame
from fedmeadow.common.errors import InputError

LABEL = Wanted(("label",))
TEXTS = Wanted(("text", "note", "comment"), alone=True, by_line=True)
PLAIN = "age,dose,label\n50,1.5,ill\n61,2,well\n"
CELLS = {"age": ["50", "61"], "dose": ["1.5", "2"], "label": ["ill", "well"]}
NUMBERED = dict(zip("123", CELLS.values(), strict=True))
RECORDS = [{"age": 50, "dose": 1.5, "label": "ill"}, {"age": 61, "dose": 2, "label": "well"}]
ARFF = "% From a clinic\n@RELATION r\n@attribute 'age' numeric\n@ATTRIBUTE dose REAL\n"
ARFF += "@attribute label{ill,well}\n@data\n"


def cells(file, wanted=LABEL):
    frame = read_frame(file, wanted)
    return {h: column.to_pylist() for h, column in zip(frame.headings, frame.columns, strict=True)}


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv.gz", gzip.compress(PLAIN.encode(), mtime=0)),
        ("a.csv.bz2", bz2.compress(PLAIN.encode())),
        ("a.csv.xz", lzma.compress(PLAIN.encode())),
        ("a.txt", "  age   dose  label\n   50    1.5  ill\n   61      2  well\n"),
        ("a.json", json.dumps(RECORDS, indent=1)),
        ("b.json", json.dumps({"version": 2, "data": RECORDS})),
        ("c.json", "\n".join(map(json.dumps, RECORDS))),
        ("a.arff", ARFF + "50, 1.5, 'ill'\n% checked\n\n61,2,\"well\",\n"),
    ],
    ids=lambda value: str(value)[:9],
)
def test_each_format_gives_the_cells(tmp_path, name, content):
    assert cells(saved(tmp_path, name, content)) == CELLS


@pytest.mark.parametrize(
    "text",
    [
        "50, 1.5, ill\n61, 2, well\n\n",
        "|1x3 Cross validator\n50, 1.5, ill\n61, 2, well\n",
        " 50   1.5  ill\n 61     2  well  \n",
        "50\t\t1.5\till\n61\t2\twell\n",
    ],
)
def test_a_table_of_uci_has_numbered_columns(tmp_path, text):
    assert cells(saved(tmp_path, "a.data", text), Wanted(("3",))) == NUMBERED


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("high,2,small,bad\nhigh,4,big,good\nlow,4,small,bad\n", ["high", "2", "small", "bad"]),
        ("ham\tLate, sorry\nspam\tYou won\nham\tSoup, tea\n", ["ham", "Late, sorry"]),
        ("1,5;2,5;0\n3,5;4,5;1\n", ["1,5", "2,5", "0"]),
        ("1,,,2,0\n3,4,5,6,1\n", ["1", "", "", "2", "0"]),
        ('18.0  8  3.5\t"a car"\n9.0   4  ?\t"a van"\n', ["18.0", "8", "3.5", "a car"]),
    ],
)
def test_a_first_row_of_values_is_kept_and_split_rightly(tmp_path, text, first):
    found = cells(saved(tmp_path, "a.data", text), Wanted(("1",)))
    assert [column[0] for column in found.values()] == first


@pytest.mark.parametrize(
    "text",
    [
        '"","age","dose","label"\n"1",50,1.5,"ill"\n"2",61,2,"well"\n',
        '"age" "dose" "label"\n"1" 50 1.5 "ill"\n"2" 61 2 "well"\n',
        '"age","dose","label"\n"1",50,1.5,"ill"\n"2",61,2,"well"\n',
        "age\tdose\tlabel\n1\t50\t1.5\till\n2\t61\t2\twell\n",
    ],
)
def test_the_row_names_of_r_move_no_column(tmp_path, text):
    assert cells(saved(tmp_path, "a.txt", text)) == {"(column 1)": ["1", "2"]} | CELLS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,dose,label\n1,1,5,ill\n2,2,5,well\n", "line 2: more cells than headings"),
        ("a.txt", "a b label\n" + "1 2 x\n" * 20 + "1 y\n", "line 22: fewer cells than columns"),
        ("a.arff", ARFF + "50,ill\n", "line 7: 2 cells, and there are 3 attributes"),
        ("a.arff", ARFF + "{0 50, 2 ill}\n", "line 7: sparse ARFF"),
        ("a.json", '{"age": {"0": 50}}', "is not one list of records"),
        ("a.json", '[{"age": 50},', "is not JSON: .* line 1"),
        ("a.json", '{"user_data": {"u": {"x": [[1], [1, 2]], "y": [0, 1]}}}', "LEAF, but"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a character"),
        ("a.jsonl", "".join(f'{{"k{n}": 1}}\n' for n in range(20_000)), "5,000 columns"),
        ("a.csv.gz", PLAIN, "cannot be unpacked"),
        ("a.sav", PLAIN, "cannot be read as a file of SPSS"),
        ("a.sas7bdat", PLAIN, "cannot be read as a file of SAS"),
    ],
    ids=lambda value: value[:12],
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        cells(saved(tmp_path, name, content))


def test_a_zip_file_is_read_if_it_holds_one_table(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("rows.csv", PLAIN)
    assert cells(tmp_path / "a.zip") == CELLS
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("test.csv", PLAIN)
    with pytest.raises(InputError, match=r"archive of rows\.csv, test\.csv\. Unpack it"):
        cells(tmp_path / "a.zip")
    monkeypatch.setattr(table_text, "LARGEST_TABLE", 1 << 20)
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 MiB"):
        cells(saved(tmp_path, "b.csv.gz", gzip.compress(b"1" * (2 << 20))))


@pytest.mark.parametrize("name", ["a.sav", "a.dta"])
def test_value_labels_are_categories_and_user_missing_codes_are_empty(tmp_path, name):
    is_spss = name.endswith("sav")
    table = {"id": [12345678901234.0, 2, 3], "pain": [1, 2, 3], "label": [1, 2, 1]}
    table["age"] = [50.5, -9 if is_spss else "a", None]
    labels = {"label": {1: "ill", 2: "well"}, "pain": {1: "none", 3: "worst"}}
    write = pyreadstat.write_sav if is_spss else pyreadstat.write_dta
    missing = (
        {"missing_ranges": {"age": [-9]}} if is_spss else {"missing_user_values": {"age": ["a"]}}
    )
    write(pd.DataFrame(table), tmp_path / name, variable_value_labels=labels, **missing)
    assert cells(tmp_path / name) == {
        "id": ["12345678901234", "2", "3"],
        "pain": ["1", "2", "3"],
        "label": ["ill", "well", "ill"],
        "age": ["50.5", "", ""],
    }
    assert "pain (1 is 'none'" in read_frame(tmp_path / name, LABEL).notices.texts()[0]


def test_a_transport_file_of_sas(tmp_path):
    pyreadstat.write_xport(pd.DataFrame(RECORDS), tmp_path / "a.xpt")
    assert cells(tmp_path / "a.xpt") == CELLS


def test_the_users_of_leaf_are_sites(tmp_path):
    users = {"u": {"x": [[1, 0.5], [2, 0]], "y": [0, 1]}, "v": {"x": [[3, 1]], "y": [1]}}
    assert cells(saved(tmp_path, "a.json", json.dumps({"user_data": users}))) == {
        "site": ["u", "u", "v"],
        "x1": ["1", "2", "3"],
        "x2": ["0.5", "0", "1"],
        "label": ["0", "1", "1"],
    }
    tweets = {"user_data": {"u": {"x": [["7", "Monday", "NO_QUERY", "u", "Hello"]], "y": [1]}}}
    assert cells(saved(tmp_path, "b.json", json.dumps(tweets)))["text"] == ["Hello"]


def test_a_repeated_heading_is_numbered(tmp_path):
    file = saved(tmp_path, "a.csv", "x, X,x (2),x,label\n1,2,3,4,a\n")
    assert cells(file) == {
        "x": ["1"],
        "X (3)": ["2"],
        "x (2)": ["3"],
        "x (4)": ["4"],
        "label": ["a"],
    }


LINES = [
    ['"Great phone, they said', "It broke", 'The 5" screen is dim', "Fine"],
    ["Good, really", "Bad, very bad", "Thanks, note", "It broke at once, ok", "I love it"],
    ["Good phone", "No, comment", "A third line"],
    ["It works", "It broke", "# So what"],
]


@pytest.mark.parametrize("lines", LINES)
@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_a_text_a_line_is_a_text_a_line(tmp_path, name, lines):
    assert cells(saved(tmp_path, name, "\n".join(lines)), TEXTS) == {"text": lines}


def test_only_a_csv_file_of_texts_has_a_heading_and_quotes(tmp_path):
    text = 'text\n"Thanks, note"\n\nThanks, note\n'
    assert cells(saved(tmp_path, "a.csv", text), TEXTS) == {"text": ["Thanks, note"] * 2}
    frame = read_frame(saved(tmp_path, "a.txt", text), TEXTS)
    assert frame.columns[0].to_pylist() == ["text", '"Thanks, note"', "Thanks, note"]
    assert frame.lines.tolist() == [1, 2, 4]
    frame = read_frame(saved(tmp_path, "b.csv", "utterance\nIt broke\n"), TEXTS)
    assert frame.lines.tolist() == [2]
    assert "'utterance'" in frame.notices.texts()[0]


def test_a_long_text_in_the_first_rows_is_read(tmp_path):
    text = "word " * 40_000 + "end"
    assert cells(saved(tmp_path, "a.csv", f"text,label\n{text},a\n"))["text"] == [text]


def test_no_odd_column_refuses_a_parquet_table(tmp_path):
    ids = [uuid.UUID(int=2**127 + 255).bytes] * 2
    odd = {
        "id": pa.array(ids, pa.uuid()),
        "hash": [b"\xff\x00", b"\xfe"],
        "address": [{"town": "a"}, {"town": "b"}],
        "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
        "label": [["a", None], []],
        "marks": [[1, None], [0, 1]],
    }
    pq.write_table(pa.table(odd), tmp_path / "a.parquet")
    assert not ParquetFile(tmp_path / "a.parquet").holds_images
    assert cells(tmp_path / "a.parquet") == {
        "id": [ids[0].hex()] * 2,
        "pair": ["1|2", "3|4"],
        "label": ["a", ""],
        "marks": ["NA", "0|1"],
    }
    assert "'hash', 'address'" in read_frame(tmp_path / "a.parquet", LABEL).notices.texts()[0]


def test_a_duration_is_in_seconds_whoever_wrote_it(tmp_path):
    stay = timedelta(days=2)
    units = {unit: pa.array([stay], pa.duration(unit)) for unit in ("s", "ns")}
    pq.write_table(pa.table(units), tmp_path / "a.parquet")
    assert cells(tmp_path / "a.parquet") == {"s": ["172800"], "ns": ["172800"]}
    earlier = LABEL.saved(Data().read_as_0_3())
    assert cells(tmp_path / "a.parquet", earlier)["ns"] == ["172800000000000"]
    book = openpyxl.Workbook()
    book.active.append(["stay", "label"])
    book.active.append([stay, "ill"])
    book.save(tmp_path / "a.xlsx")
    assert float(cells(tmp_path / "a.xlsx")["stay"][0]) == 172800


def test_a_parquet_file_is_measured_before_it_is_unpacked(tmp_path):
    texts = pa.DictionaryArray.from_arrays([0] * 30_000, ["word " * 20_000])
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(InputError, match="unpacks to more than the limit of 2 GiB"):
        cells(tmp_path / "a.parquet")
