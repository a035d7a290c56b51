"""Finds the file that a table's cell names: a path, a file's name, or an id without an ending."""

import filecmp
import unicodedata
from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path

from fedmeadow.common.data.images.decoding import is_image
from fedmeadow.common.data.source import list_files
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import split_in


class ImageIndex:
    """Of the images below `root`. Unless `images` are given, they are listed on the first miss."""

    def __init__(self, root: Path, images: list[Path] | None = None) -> None:
        self.root = root
        self._images = images
        self._listing = cache(_listing)

    def candidates(self, folder: Path, cell: str) -> list[Path]:
        """`folder` holds the table."""
        parts = [
            part for part in _fold(cell).replace("\\", "/").split("/") if part not in ("", ".")
        ]
        if not parts:
            return []
        exact = self._as_written(folder, cell)
        if exact:
            return [exact]
        found = self._by_name.get(parts[-1]) or self._by_name.get(_number(parts[-1]), [])
        above = parts[:-1]
        found = [f for f in found if not above or [*map(_fold, f.parts[-len(parts) : -1])] == above]
        return [file for file in found if file.is_relative_to(folder)] or found

    def find(self, origin: str, folder: Path, cell: str, split: str) -> Path:
        found = self.candidates(folder, cell)
        if len(found) > 1 and split:  # each split may count its images from 1
            found = [file for file in found if self.split_of(file) == split] or found
        if not found:
            raise InputError(f"{origin}: there is no file '{cell}' in or below {self.root}.")
        for other in found[1:]:
            if not filecmp.cmp(found[0], other, shallow=False):
                raise InputError(
                    f"{origin}: '{cell}' may be {found[0]} or {other}. Name a column of whole "
                    "paths with data.path-column, or move one of them away."
                )
        return found[0]

    def split_of(self, file: Path) -> str:
        """The split that the innermost such folder on its path names, if any."""
        inside = file.relative_to(self.root) if file.is_relative_to(self.root) else file
        return next(filter(None, map(split_in, reversed(inside.parts[:-1]))), "")

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        images = self._images or filter(is_image, list_files(self.root))
        named = defaultdict(list)
        for file in images:
            stem = _fold(file.stem)
            for key in {_fold(file.name), stem, _number(stem)} - {""}:
                named[key].append(file)
        return named

    def _as_written(self, folder: Path, path: str) -> Path | None:
        """Or else as Windows and macOS would find it."""
        try:
            if (folder / path).is_file():
                return folder / path
            if not {"/", "\\", "."} & set(path):
                return None
            wanted = folder / path.replace("\\", "/")
            found = Path(wanted.anchor)
            for part in wanted.parts[1:]:
                known = (found / part).exists()
                found /= part if known else self._listing(found).get(_fold(part), part)
            return found if found.is_file() else None
        except (OSError, ValueError):
            return None


def _number(name: str) -> str:
    """A key that no file's name has, for ids whose leading zeros a spreadsheet has dropped."""
    return f"/{name.lstrip('0')}" if name.isdecimal() else ""


def _listing(folder: Path) -> dict[str, str]:
    return {_fold(entry.name): entry.name for entry in sorted(folder.iterdir())}


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
