"""The files of a source of rows, and their frames, each with the split that its name gives."""

import os
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedmeadow.common.config.data_table import BUILT_IN, HUB, TABLES
from fedmeadow.common.data.files.frame import Frame, Joined
from fedmeadow.common.data.files.headings import Wanted
from fedmeadow.common.data.files.read_frame import EXCEL, PARQUET, arrow_frame, read_frame
from fedmeadow.common.data.folders import existing, is_stray, list_files, split_of
from fedmeadow.common.data.images.decoding import is_image
from fedmeadow.common.data.readers.read_hub import load_hub
from fedmeadow.common.data.readers.read_idx import IDX_NAME
from fedmeadow.common.data.reading import Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import split_in, usual_split
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

_SURE = (".csv", ".tsv", ".jsonl", PARQUET, *EXCEL)
_LOOSE = (".data", ".dat", ".tab", ".txt")  # in a folder, these may well be a read-me
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|mean|average|mittelwert):?", re.I)


def row_files(root: Path) -> list[Path]:
    """Return the file, or a folder's files of rows. A folder that holds images has none."""
    if root.is_file():
        return [root] if root.suffix.lower() in _SURE + _LOOSE else []
    if not root.is_dir() or _holds_images(root):
        return []
    files = [file for file in list_files(root) if not is_stray(file)]
    sure = [file for file in files if file.suffix.lower() in _SURE]
    if sure:
        return sure
    loose = [file for file in files if file.suffix.lower() in _LOOSE]
    return [file for file in loose if file.suffix.lower() != ".txt" or split_in(file.stem)]


def read_splits(
    name: str, wanted: Wanted, reading: Reading, notices: Notices, labelled: bool
) -> tuple[Joined, list[str]]:
    """Return a source's files as one table, and the split of each file.

    Unless `labelled`, it reads only the files for training, if there are any.
    """
    if name in TABLES:
        return Joined(name, [_breast_cancer()]), ["train"]
    found: dict[Path | Frame, str]
    if name.startswith(HUB):
        found = _hub_frames(name)
    else:
        found = {file: split_of(Path(name), file) for file in _files(name)}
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


def _files(name: str) -> list[Path]:
    files = [] if name in BUILT_IN else row_files(existing(name, TABLES))
    if not files:
        raise InputError(
            f"{name} holds no table or texts. Those are read from CSV, Parquet, Excel and JSON "
            "Lines files, or a folder of them without images."
        )
    return files


def _hub_frames(name: str) -> dict[Path | Frame, str]:
    return {
        arrow_frame(
            Path(f"{name}, {title}"), split.with_format("arrow")[:], _names(split.features)
        ): usual_split(title)
        for title, split in load_hub(name).items()
    }


def _names(features: dict[str, object]) -> dict[str, list[str]]:
    return {heading: getattr(kind, "names", []) for heading, kind in features.items()}


def _breast_cancer() -> Frame:
    """Breast Cancer Wisconsin (Diagnostic), which ships with scikit-learn."""
    from sklearn.datasets import load_breast_cancer

    found = load_breast_cancer()
    columns = dict(zip(map(str, found.feature_names), np.array(found.data.T), strict=True))
    table = pa.table(columns | {"label": found.target})
    return arrow_frame(Path(TABLES[0]), table, {"label": list(map(str, found.target_names))})


def _holds_images(root: Path) -> bool:
    """Stop at the first image, since such a folder may hold millions."""
    for folder, inner, names in os.walk(root, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(".")]
        for file in (Path(folder, name) for name in names if not name.startswith(".")):
            if file.suffix.lower() == ".npz" or IDX_NAME.search(file.name) or is_image(file):
                return True
    return False
