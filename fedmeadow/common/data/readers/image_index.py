"""Finds the file that a table's cell names: a path, a file's name, or an id without an ending."""

import filecmp
from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path

from fedmeadow.common.data.folders import list_files, split_by_folder
from fedmeadow.common.data.images.decoding import is_image
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import file_key


class ImageIndex:
    """The images below `root`. Unless they are given, they are listed when a path first misses."""

    def __init__(self, root: Path, images: list[Path] | None = None) -> None:
        self.root = root
        self._images = images
        self._names_in = cache(_names_in)

    def candidates(self, folder: Path, cell: str) -> list[Path]:
        """Return the files that a cell may mean, in a table that lies in `folder`."""
        parts = file_key(cell).replace("\\", "/").split("/")
        parts = [part for part in parts if part not in ("", ".")]
        if not parts:
            return []
        exact = self._as_written(folder, cell)
        if exact:
            return [exact]
        *folders, name = parts
        found = self._by_name.get(name) or self._by_name.get(_number_key(name), [])
        found = [f for f in found if list(map(file_key, f.parts[-len(parts) : -1])) == folders]
        return [file for file in found if file.is_relative_to(folder)] or found

    def in_split(self, files: list[Path], split: str) -> list[Path]:
        """Return those of the files that lie in the split's folders, or all if none does."""
        if len(files) < 2:
            return files
        return [file for file in files if split_by_folder(self.root, file) == split] or files

    def find(self, origin: str, folder: Path, cell: str, split: str) -> Path:
        """Return the one image that a cell means, or refuse the row at `origin`."""
        found = self.candidates(folder, cell)
        if split:  # each split may count its images from 1
            found = self.in_split(found, split)
        if not found:
            raise InputError(f"{origin}: there is no file '{cell}' in or below {self.root}.")
        for other in found[1:]:
            if not filecmp.cmp(found[0], other, shallow=False):
                raise InputError(
                    f"{origin}: '{cell}' may be {found[0]} or {other}. Name a column of whole "
                    "paths with data.path-column, or move one of them away."
                )
        return found[0]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        images = self._images or filter(is_image, list_files(self.root))
        named = defaultdict(list)
        for file in images:
            stem = file_key(file.stem)
            for key in {file_key(file.name), stem, _number_key(stem)} - {""}:
                named[key].append(file)
        return named

    def _as_written(self, folder: Path, path: str) -> Path | None:
        """Return the file at this path, or the one that Windows or macOS would find there."""
        try:
            if (folder / path).is_file():
                return folder / path
            if not {"/", "\\", "."} & set(path):
                return None
            wanted = folder / path.replace("\\", "/")
            found = Path(wanted.anchor)
            for part in wanted.parts[1:]:
                exists = (found / part).exists()
                found /= part if exists else self._names_in(found).get(file_key(part), part)
            return found if found.is_file() else None
        except (OSError, ValueError):
            return None


def _number_key(name: str) -> str:
    """Return a key that no file's name has, for ids whose leading zeros a spreadsheet dropped."""
    return f"/{name.lstrip('0')}" if name.isdecimal() else ""


def _names_in(folder: Path) -> dict[str, str]:
    return {file_key(entry.name): entry.name for entry in sorted(folder.iterdir())}
