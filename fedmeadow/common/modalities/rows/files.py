"""The files of a source of rows. Nothing is read here."""

import os
from pathlib import Path

from fedmeadow.common.data.files.read_frame import EXCEL, PARQUET
from fedmeadow.common.data.folders import is_stray, list_files
from fedmeadow.common.data.images.decoding import is_image
from fedmeadow.common.data.readers.read_idx import IDX_NAME
from fedmeadow.common.names.column_roles import split_in

_SURE = (".csv", ".tsv", ".jsonl", PARQUET, *EXCEL)
_LOOSE = (".data", ".dat", ".tab", ".txt")  # in a folder, these may well be a read-me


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


def _holds_images(root: Path) -> bool:
    """Stop at the first image, since such a folder may hold millions."""
    for folder, inner, names in os.walk(root, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(".")]
        for file in (Path(folder, name) for name in names if not name.startswith(".")):
            if file.suffix.lower() == ".npz" or IDX_NAME.search(file.name) or is_image(file):
                return True
    return False
