"""A listing of image files, to whose rows folders and tables each add what they know."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from fedmeadow.common.data.listing import Listing
from fedmeadow.common.data.reading import NONE, Reading


@dataclass
class ImageFile:
    """One row of a `FileListing`.

    Attributes:
        file: The image.
        label: Its cell, as `Labels` describes it.
        cells: Its site, group and split by meaning, as far as they are known.
        line: Where a table lists it, if one does.
    """

    file: Path
    label: object
    cells: dict[str, str]
    line: str = ""

    @property
    def origin(self) -> str:
        """Return its name in messages."""
        return f"{self.file} ({self.line})" if self.line else str(self.file)


@dataclass
class FileListing(Listing):
    """A listing whose rows are gathered one by one, and become columns once it is `finished`.

    Attributes:
        entries: The rows.
        tables: The files of the tables that were used.
        class_doubts: Evidence against the labels, which listing the classes settles.
    """

    entries: list[ImageFile] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    class_doubts: list[str] = field(default_factory=list)

    def has(self, meaning: str) -> bool:
        """Say whether any row has a site, a group or a split."""
        return any(meaning in entry.cells for entry in self.entries)

    def finished(self, reading: Reading) -> Listing:
        """Return it with its columns filled."""
        entries = self.entries
        self.lists_files = True
        self.paths = self._paths
        splits = [entry.cells.get("split", "train") for entry in entries]
        self.add(
            str(self.name),
            [entry.label for entry in entries],
            "train" if reading.column("split") == NONE else splits,
            lambda: ((entry.origin, entry.file) for entry in entries),
            [entry.cells.get("site") for entry in entries],
            [entry.cells.get("group") for entry in entries],
            lambda row: entries[row].line or entries[row].origin,
            lambda row, _seed: (entries[row].origin, entries[row].file),
        )
        for doubt in self.class_doubts:
            self.notices.doubt(doubt, settled_by="data.classes")
        return self

    def _paths(self) -> list[str]:
        """Return the images' paths from the source's folder, or from that of its manifest."""
        source = Path(self.name)
        root = source if source.is_dir() else source.parent
        paths = (os.path.relpath(entry.file, root) for entry in self.entries)
        return [path.replace(os.sep, "/") for path in paths]
