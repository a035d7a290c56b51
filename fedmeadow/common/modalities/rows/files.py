"""The frames of a source of rows, each with the split that its file's name gives."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedmeadow.common.config.data_table import BUILT_IN, HUB, TABLES
from fedmeadow.common.data.files.formats import nothing_to_read
from fedmeadow.common.data.files.frame import Frame, Joined
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.files.read_frame import arrow_frame, read_frame
from fedmeadow.common.data.folders import existing, list_files
from fedmeadow.common.data.readers.read_hub import load_hub
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.rows.which_files import (
    holds_images,
    note_others,
    row_files,
    split_of_rows,
)
from fedmeadow.common.names.column_roles import usual_split
from fedmeadow.common.names.spelling import column_key
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|mean|average|mittelwert):?", re.I)


def read_splits(
    name: str, wanted: Wanted, reading: Reading, notices: Notices, labelled: bool
) -> tuple[Joined, list[str]]:
    """Return a source's files as one table, and the split of each file.

    Unless `labelled`, it reads only the files for training, if there are any.
    """
    if name in TABLES:
        return Joined(name, [_breast_cancer()]), ["train"]
    as_0_3 = reading.data.as_0_3
    wanted = wanted.saved(reading.data)
    found: dict[Path | Frame, str]
    if name.startswith(HUB):
        found = _hub_frames(name, as_0_3)
    else:
        files = _files(name, as_0_3)
        found = {file: split_of_rows(Path(name), file, as_0_3) for file in files}
        if labelled or Path(name).is_dir():
            note_others(Path(name), files, notices)
    if reading.column("split"):  # a column, or nothing, says how to split
        found = dict.fromkeys(found, "train")
    names_training = "train" in found.values()
    splits = {}
    left_out = []
    for part, split in found.items():
        if split or not names_training:
            splits[part] = split or "train"
        else:
            left_out.append(f"{_file_of(part)}, as neither train nor test")
    frames = []
    splits_read = []
    for part, split in splits.items():
        if labelled or split == "train" or "train" not in splits.values():
            frame = read_frame(part, wanted) if isinstance(part, Path) else part
            if labelled and names_training and split == "test" and not wanted.is_in(frame.headings):
                left_out.append(f"{_file_of(part)}, since it has no labels")
            else:
                frames.append(frame)
                splits_read.append(split)
    if left_out:
        notices.note(f"Left out: {some(left_out, separator='; ')}.")
    for frame in frames:
        notices.extend(frame.notices)
        if labelled:
            _check_label_is_single(frame, wanted, reading)
    return Joined(name, frames), splits_read


def check_no_totals(table: Joined) -> None:
    """Refuse a last row that adds up the others, as a spreadsheet's may."""
    for frame in table.frames:
        if len(frame.columns) <= 2:
            continue
        for row in range(max(len(frame) - 3, 0), len(frame)):
            column = next(cells for cells in frame.columns if cells[row].as_py())
            cell = column[row].as_py()
            if _TOTAL.fullmatch(cell) and column.index(cell).as_py() == row > 0:
                raise InputError(f"{frame.where(row)}: '{cell}' is no example. Remove that row.")


def _file_of(part: Path | Frame) -> Path:
    return part if isinstance(part, Path) else part.file


def _check_label_is_single(frame: Frame, wanted: Wanted, reading: Reading) -> None:
    """Refuse a second column under the label's heading, which would be taken for a feature."""
    dropped = set(map(column_key, reading.data.dropped))
    for heading in frame.headings:
        first = heading.removesuffix(" (2)")
        is_repeated = first != heading and column_key(first) in frame.places
        if is_repeated and wanted.is_in([first]) and column_key(heading) not in dropped:
            raise InputError(
                f"{frame.file} has two columns '{first}', and the second is called '{heading}'. "
                "Name the label with data.label-column, and list the other in data.drop-columns."
            )


def _files(name: str, as_0_3: bool) -> list[Path]:
    if name in BUILT_IN:
        raise InputError(f"{name} holds no table or texts, but images.")
    root = existing(name, TABLES)
    files = row_files(root, as_0_3)
    if not files:
        if holds_images(root):
            raise InputError(f"{name} holds images. Set data.source to the table's own file.")
        raise nothing_to_read(root, list_files(root), "table or texts")
    return files


def _hub_frames(name: str, as_0_3: bool) -> dict[Path | Frame, str]:
    frames: dict[Path | Frame, str] = {}
    for title, split in load_hub(name).items():
        table = split.with_format("arrow")[:]
        frame = arrow_frame(Path(f"{name}, {title}"), table, _names(split.features), as_0_3)
        frames[frame] = usual_split(title)
    return frames


def _names(features: dict[str, object]) -> dict[str, list[str]]:
    return {heading: getattr(kind, "names", []) for heading, kind in features.items()}


def _breast_cancer() -> Frame:
    """Breast Cancer Wisconsin (Diagnostic), which ships with scikit-learn."""
    from sklearn.datasets import load_breast_cancer

    found = load_breast_cancer()
    columns = dict(zip(map(str, found.feature_names), np.array(found.data.T), strict=True))
    table = pa.table(columns | {"label": found.target})
    return arrow_frame(Path(TABLES[0]), table, {"label": list(map(str, found.target_names))})
