"""A manifest and a table are read by the same rules, in every format."""

import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import load, write_image
from row_files import federation

from fedmeadow.common.data.files import frame
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.files.read_frame import read_frame
from fedmeadow.common.errors import InputError

LABELS = [0, 1] * 10
ROWS = {
    "manifest": [{"path": f"scans/{n}.png", "label": "ab"[n % 2]} for n in range(20)],
    "table": [{"age": 20 + n * 7 % 11, "label": "ab"[n % 2]} for n in range(20)],
}


@pytest.fixture
def root(tmp_path):
    for number, label in enumerate(LABELS):
        write_image(tmp_path / f"scans/{number}.png", label)
    return tmp_path


def save(file, rows, inserted=None):
    """`inserted` is a line, or a workbook's row, that goes right below the headings."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    if inserted:
        lines.insert(1, inserted.split(","))
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    elif file.suffix == ".jsonl":
        file.write_text("\n".join(map(json.dumps, rows)))
    elif file.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for cells in lines:
            book.active.append(cells)
        book.save(file)
    else:
        file.write_text("".join(",".join(map(str, cells)) + "\n" for cells in lines))
    return file


def labels_of(source, keys=None):
    keys = keys or {}
    return federation(
        source, {"partition.scheme": "iid", "partition.clients": 1} | keys
    ).pool.labels.tolist()


def first_column(file, text, wanted):
    file.write_text(text)
    return read_frame(file, wanted).columns[0].to_pylist()


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("name", ["rows.csv", "rows.xlsx"])
@pytest.mark.parametrize("line", ["-----", "---,___", "# checked", "# checked,", "#checked,,,"])
def test_comments_and_drawn_lines_are_no_rows(root, kind, name, line):
    assert labels_of(save(root / name, ROWS[kind], line)) == LABELS


def test_a_skipped_line_that_could_have_been_a_row_is_named(tmp_path):
    file = save(tmp_path / "rows.csv", ROWS["table"], "# checked,")
    [note] = read_frame(file, Wanted(("label",))).notices.texts()
    assert note.endswith("lines are skipped as comments or drawn lines: 2.")


def test_signs_and_hashtags_are_data(tmp_path):
    signs = "protein,label\n+++,+\n-,-\n--,+\n"
    assert first_column(tmp_path / "a.csv", signs, Wanted(("label",))) == ["+++", "-", "--"]
    texts = "text,label\n#late again,\nall is well,\n"
    assert len(first_column(tmp_path / "b.csv", texts, Wanted(("label",)))) == 2
    one_text = "text,label\n#late again,\n"
    assert first_column(tmp_path / "c.csv", one_text, Wanted(("text",), alone=True))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx", ".parquet"])
def test_a_manifest_in_any_format_is_read_by_its_name_or_in_its_folder(root, suffix):
    file = save(root / f"labels{suffix}", ROWS["manifest"])
    assert labels_of(file) == labels_of(root) == LABELS
    save(file, [{"scan": n, "image": f"{n}.png", "dx": "ab"[n % 2]} for n in range(20)])
    keys = {"data.label-column": "dx"}
    assert labels_of(file, keys) == labels_of(root, keys) == LABELS


@pytest.mark.parametrize(("suffix", "place"), [(".xlsx", "row 22"), (".parquet", "row 21")])
def test_a_fault_in_such_a_manifest_is_named_by_its_row(root, suffix, place):
    rows = [*ROWS["manifest"], {"path": "gone.png", "label": "a"}]
    with pytest.raises(InputError, match=f"{place}: there is no file 'gone.png'"):
        load(save(root / f"labels{suffix}", rows))


def test_class_folders_need_no_workbook_or_bare_list_beside_them(tmp_path):
    for number, label in enumerate(LABELS):
        write_image(tmp_path / f"{'ab'[label]}/{number}.png", label)
    (tmp_path / "minutes.xlsx").write_text("locked")
    (tmp_path / "boxes.csv").write_text("a/0.png,1,1\na/2.png,2,2\nb/1.png,1,1,5,5\n")
    assert labels_of(tmp_path) == sorted(LABELS)


def test_a_manifest_may_repeat_an_unused_heading_and_have_more_rows(root, monkeypatch):
    monkeypatch.setattr(frame, "MOST_ROWS", 5)
    rows = "".join(f"{n},scans/{n}.png,{label},x,y\n" for n, label in enumerate(LABELS))
    (root / "list.csv").write_text("Label,v2\n,path,label,note,note\n" + rows)
    assert labels_of(root / "list.csv") == LABELS


def test_a_title_that_begins_like_the_headings_is_passed_over(root):
    file = save(root / "list.csv", [row | {"site": "north"} for row in ROWS["manifest"]])
    file.write_text("Label,v2\n" + file.read_text())
    assert labels_of(file) == LABELS


def test_two_stray_quotes_swallow_no_row_of_a_manifest(root):
    rows = 'scans/0.png,a,"5 cm\nscans/1.png,b,7 cm"\nscans/2.png,a,\n'
    (root / "list.csv").write_text("path,label,note\n" + rows)
    with pytest.raises(InputError, match="line 2: a double quote is not closed"):
        load(root / "list.csv")


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("words", [("nein", "ja"), ("FALSCH", "WAHR"), ("no", "x")])
def test_findings_take_the_words_that_features_take(root, kind, words):
    marks = [[n % 2, int(n % 3 == 0)] for n in range(20)]
    rows = [
        dict([next(iter(row.items()))], edema=words[edema], mass=words[mass])
        for row, (edema, mass) in zip(ROWS[kind], marks, strict=True)
    ]
    keys = {"data.label-column": ["edema", "mass"]}
    assert labels_of(save(root / "rows.csv", rows), keys) == marks
