"""Which files of a source hold its rows, and which split the name of each gives."""

import os
import re
from pathlib import Path

from fedmeadow.common.data.files import formats
from fedmeadow.common.data.files.formats import ending, unpacked_name
from fedmeadow.common.data.folders import is_stray, list_files, split_of
from fedmeadow.common.data.images.decoding import is_image
from fedmeadow.common.data.readers.read_idx import IDX_NAME
from fedmeadow.common.names.column_roles import split_in
from fedmeadow.common.notices import Notices

_USUAL = (*formats.CSV, ".jsonl", formats.PARQUET, *formats.EXCEL)
_SURE = (*_USUAL, *formats.JSON_LINES, formats.ARFF, *formats.STATISTICS)
_PLAIN_IN_0_3 = (".data", ".dat", ".tab", ".txt")
_ABOUT_THE_DATA = re.compile(
    r"read[ _-]?me|licen[cs]e|copying|citation|change(log|s)|^(index|classes|makefile|about)$"
    r"|names$|info$|descri|code[ _-]?book|dictionary|meta|config|requirements|sums?$",
    re.IGNORECASE,
)


def row_files(root: Path, as_0_3: bool = False) -> list[Path]:
    """Return the file, or a folder's files of rows. A folder that holds images has none.

    Files whose endings leave more doubt count only in a folder that has no others.
    """
    if root.is_file():
        return [root] if _may_hold_rows(root) else []
    if not root.is_dir() or holds_images(root):
        return []
    files = [file for file in list_files(root) if not is_stray(file)]
    if as_0_3:
        return _as_0_3(files)
    files = list(filter(_may_hold_rows, files))
    return _sure(files) or _plain(files) or _vague(root, files)


def split_of_rows(root: Path, file: Path, as_0_3: bool = False) -> str:
    """Return the split that a file's name or folder gives, as in adult.test and KDDTrain+.txt."""
    if as_0_3 or file == root:
        return split_of(root, file)
    return _split_in_name(file) or split_of(root, file)


def note_others(root: Path, read: list[Path], notices: Notices) -> None:
    """Name what is not `read`: a folder's other files, or the test file beside a single file."""
    if root.is_dir():
        used = set(read)
        others = [file for file in list_files(root) if used.isdisjoint((file, *file.parents))]
        formats.note_not_read(root, others, notices)
        return
    names = [root.stem + suffix for suffix in formats.TEST_ENDINGS]
    names += [root.name.replace("train", "test"), root.name.replace("Train", "Test")]
    for test in map(root.with_name, names):
        if test != root and test.is_file():
            notices.note(f"{test} is not read. To test on it, set data.source to their folder.")


def holds_images(root: Path) -> bool:
    """Say whether a folder holds images. It stops at the first, since there may be millions."""
    for folder, inner, names in os.walk(root, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(".")]
        if any(_has_images(Path(folder, name)) for name in names if not name.startswith(".")):
            return True
    return False


def _has_images(file: Path) -> bool:
    return file.suffix.lower() == ".npz" or bool(IDX_NAME.search(file.name)) or is_image(file)


def _may_hold_rows(file: Path) -> bool:
    if not formats.has_rows_ending(file) or _has_images(file):
        return False
    if file.suffix:
        return True
    try:
        with file.open("rb") as stream:
            return b"\0" not in stream.read(1024)  # programs and pickles have no ending either
    except OSError:
        return False


def _sure(files: list[Path]) -> list[Path]:
    """Return the tables in the usual formats, and any others on their level that are no copies."""
    chosen = [file for file in files if file.suffix.lower() in _USUAL]
    levels = {len(file.parts) for file in chosen}
    taken = {file.with_suffix("") for file in chosen}
    for file in files:
        name = unpacked_name(file).with_suffix("")
        is_beside = len(file.parts) in levels or not levels
        if ending(file) in _SURE and is_beside and name not in taken:
            chosen.append(file)
            taken.add(name)
    return sorted(chosen, key=lambda file: file.parts)


def _plain(files: list[Path]) -> list[Path]:
    """Return the files such as NAME.data, NAME.test and train.txt."""
    return [
        file
        for file in _without_packed_copies(files)
        if ending(file) in formats.PLAIN or (ending(file) == ".txt" and _split_in_name(file))
    ]


def _vague(root: Path, files: list[Path]) -> list[Path]:
    """Return the files that are named for splits, or else those at the top that are no read-me."""
    files = _without_packed_copies(files)
    tables = [file for file in files if file.parent == root or ending(file) == formats.JSON]
    tables = [file for file in tables if not _ABOUT_THE_DATA.search(file.stem)]
    splits = [file for file in tables if split_of_rows(root, file)]
    return splits or [file for file in tables if file.parent == root]


def _without_packed_copies(files: list[Path]) -> list[Path]:
    """A download often lies beside what was unpacked from it."""
    unpacked = {file for file in files if file == unpacked_name(file)}
    packed = {file for file in files if ending(file) and unpacked_name(file) not in unpacked}
    return [file for file in files if file in unpacked or file in packed] or files


def _split_in_name(file: Path) -> str:
    if ending(file) in formats.TEST_ENDINGS:
        return "test"
    if ending(file) in formats.TRAIN_ENDINGS:
        return "train"
    return split_in(re.sub(r"(?<=[A-Z])(?=[A-Z][a-z])", " ", file.stem))


def _as_0_3(files: list[Path]) -> list[Path]:
    usual = [file for file in files if file.suffix.lower() in _USUAL]
    plain = [file for file in files if file.suffix.lower() in _PLAIN_IN_0_3]
    return usual or [f for f in plain if f.suffix.lower() != ".txt" or split_in(f.stem)]
