"""The files in a source's folder, and the list of classes that may lie beside them."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.column_roles import split_in
from fedmeadow.common.names.spelling import tidy_name
from fedmeadow.common.notices import Notices
from fedmeadow.common.text_file import decode_text, read_bytes

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")


def list_files(path: Path) -> list[Path]:
    """Return each file at or below `path` that is not hidden, in one order on every machine."""
    return sorted(_walk(path, ()), key=lambda file: file.parts) if path.is_dir() else [path]


def existing(name: str, built_in: Iterable[str]) -> Path:
    """Return the path of a source. If there is none, suggest one of the `built_in` names."""
    root = Path(name)
    if not root.exists():
        raise InputError(
            f"data.source: {root} does not exist, and '{root.name}' is no built-in name. "
            + suggest(root.name, built_in)
        )
    return root


def is_stray(file: Path) -> bool:
    """Say whether it is a competition's example answer, or Excel's mark of an open workbook."""
    return "submission" in file.stem.lower() or file.name.startswith("~$")


def split_of(root: Path, file: Path) -> str:
    """Return the split that the name of a file below `root` gives, or else its folder's."""
    return "" if file == root else split_in(file.stem) or split_by_folder(root, file)


def split_by_folder(root: Path, file: Path) -> str:
    """Return the split that a folder on the file's path names, the innermost first, or nothing."""
    inside = file.relative_to(root) if file.is_relative_to(root) else file
    return next(filter(None, map(split_in, reversed(inside.parts[:-1]))), "")


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:
        raise InputError(f"{folder} is a link to a folder that contains it.")
    for entry in os.scandir(folder):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), (*above, real))
        else:
            yield Path(entry.path)


def listed_classes(folder: Path, data: Data, notices: Notices) -> list[str]:
    """Return the names in the folder's classes.txt, where line N names label N, if it has one."""
    file = folder / "classes.txt"
    if not file.is_file():
        return []
    text = decode_text(file, read_bytes(file), data.code_page, notices)
    names = [tidy_name(line) for line in text.rstrip("\x1a").rstrip().split("\n")]
    for line, name in enumerate(names, start=1):
        if not name:
            raise InputError(f"{file}, line {line}: the class has no name.")
        if "\0" in name:
            raise InputError(f"{file}, line {line}: not UTF-8 text. Save it as UTF-8.")
    return names


def check_names(origin: Path | str, names: Iterable[str]) -> None:
    """Refuse a folder's name that is not UTF-8, as in some zip files. It could not be sent."""
    for name in names:
        if re.search("[\ud800-\udfff]", name):
            raise InputError(f"{origin}: the name {name!a} is not UTF-8. Rename that folder.")
