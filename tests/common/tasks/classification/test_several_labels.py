"""Every way of giving findings reads to the same marks, or is refused with the key to set."""

import json

import numpy as np
import pytest
from data_files import load, pictures, write_image, write_parquet, write_rows, write_source

from fedmeadow.common.errors import InputError

NAMES = ["edema", "mass", "nodule"]
MARKS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 0, 0], [1, 0, 1]] * 2)
SETS = [[NAMES[k] for k in np.flatnonzero(row)] for row in MARKS]


def check(source, keys=None, marks=MARKS, names=NAMES):
    pool = load(source, keys).pool
    assert (pool.spec.task, list(pool.spec.classes)) == ("multi-label", names)
    assert pool.labels.tolist() == np.asarray(marks).tolist()
    return "\n".join(pool.notices.texts())


def table(root, headings, rows):
    for number, image in enumerate(pictures(len(MARKS))):
        write_image(root / f"images/scan{number}.png", image)
    write_rows(root / "labels.csv", [("image", *headings), *rows])
    return root


def by_image(rows):
    return [(f"scan{number}", *row) for number, row in enumerate(rows)]


@pytest.mark.parametrize("nothing", ["", "No Finding"])
@pytest.mark.parametrize("join", ["|", " | ", ";", ", "])
def test_cells_with_a_separator(tmp_path, join, nothing):
    cells = [[f'"{join.join(own) or nothing}"'] for own in SETS]
    assert "2 examples" in check(table(tmp_path, ["label"], by_image(cells)))


@pytest.mark.parametrize("join", [" ", "+", "/"])
def test_a_separator_that_names_may_hold_must_be_given(tmp_path, join):
    source = table(tmp_path, ["label"], by_image([join.join(own) or "none"] for own in SETS))
    for keys in ({}, {"data.strict": False}, {"data.rename": {"mass": "yes", "*": "no"}}):
        with pytest.raises(InputError, match=r"join several labels.*data\.label-separator"):
            load(source, keys)
    check(source, {"data.label-separator": join})
    assert len(load(source, {"data.task": "single-label"}).pool.spec.classes) == 6


@pytest.mark.parametrize("damaged", ["ma\x07ss", "mass\nedema", "#N/A"])
def test_a_damaged_cell_is_no_new_finding(tmp_path, damaged):
    cells = [["|".join(own)] for own in SETS[:-1]] + [[f'"edema|{damaged}"']]
    with pytest.raises(InputError, match="is no finding"):
        load(table(tmp_path, ["label"], by_image(cells)))


def test_a_column_for_each_finding(tmp_path):
    check(table(tmp_path, NAMES, by_image(MARKS)))
    assert "-1 counts as absent" in check(table(tmp_path, NAMES, by_image(2 * MARKS - 1)))
    rows = by_image((40 + n, *(("", "1.0")[m] for m in row)) for n, row in enumerate(MARKS))
    keys = {"data.label-column": NAMES}
    assert "empty cell counts as absent" in check(table(tmp_path, ["age", *NAMES], rows), keys)
    with pytest.raises(InputError, match="has no column 'mas'"):
        load(tmp_path, {"data.label-column": ["edema", "mas"]})


def test_an_uncertain_mark_is_the_users_to_settle(tmp_path):
    marks = MARKS.copy()
    marks[3, 1] = -1
    source = table(tmp_path, NAMES, by_image(marks))
    with pytest.raises(InputError, match=r"line 5: 'mass' holds '-1'.*data\.uncertain"):
        load(source)
    check(source, {"data.uncertain": "present"})
    check(source, {"data.uncertain": "absent"}, marks.clip(0))


def test_a_row_for_each_finding(tmp_path):
    rows = [(f"scan{n}", name) for n, own in enumerate(SETS) for name in own or ["No finding"]]
    source = table(tmp_path, ["label"], rows)
    with pytest.raises(InputError, match=r'data\.task = "multi-label"'):
        load(source)
    check(source, {"data.task": "multi-label"})


def test_lists_in_json_lines(tmp_path):
    table(tmp_path, [], []).joinpath("labels.csv").unlink()
    lines = ({"file_name": f"images/scan{n}.png", "labels": own} for n, own in enumerate(SETS))
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
    check(tmp_path)


@pytest.mark.parametrize("labels", [SETS, MARKS.tolist(), [r.nonzero()[0].tolist() for r in MARKS]])
def test_lists_in_parquet(tmp_path, labels):
    write_parquet(tmp_path / "train.parquet", pictures(12), labels)
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    check(tmp_path)


def test_an_array_keeps_a_finding_that_nobody_has_and_its_validation_split(tmp_path):
    marks, images = np.pad(MARKS, ((0, 0), (0, 1))), pictures(36).reshape(3, 12, 8, 8)
    splits = {f"{name}_images": images[n] for n, name in enumerate(("train", "test", "val"))}
    splits |= {f"{name}_labels": marks for name in ("train", "test", "val")}
    np.savez(tmp_path / "chest.npz", **splits)
    check(tmp_path / "chest.npz", None, np.tile(marks, (3, 1)), list("0123"))


def test_one_hot_rows_are_classes_and_other_values_are_refused(tmp_path):
    source = write_source(tmp_path / "hot", "npz", np.eye(3)[np.arange(12) % 3])
    assert load(source).pool.labels.tolist() == [0, 1, 2] * 4
    with pytest.raises(InputError, match=r"one is 0\.5"):
        load(write_source(tmp_path / "soft", "npz", MARKS / 2))


def test_findings_merge_by_name(tmp_path):
    merged = np.stack([MARKS[:, 0], MARKS[:, 1] | MARKS[:, 2]], 1)
    source, keys = table(tmp_path, NAMES, by_image(MARKS)), {"data.rename": {"nodule": "mass"}}
    check(source, keys, merged, NAMES[:2])


def test_sources_must_agree_on_the_task(tmp_path):
    several = table(tmp_path / "a", NAMES, by_image(MARKS))
    single = write_source(tmp_path / "b", "folders", NAMES * 2, pictures(18)[12:])
    with pytest.raises(InputError, match=r"of a have several labels, and those of b one each"):
        load([str(several), single])
    assert load([str(several), single], {"data.task": "multi-label"}).pool.labels.shape == (18, 3)
