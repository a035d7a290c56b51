"""A source's files as one table, with their columns matched by name."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fedmeadow.common.arrays import Array
from fedmeadow.common.data.files.frame import Frame, check_size
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.names.spelling import column_key


@dataclass(frozen=True, eq=False)
class Joined:
    name: str
    frames: list[Frame]

    def __post_init__(self) -> None:
        check_size(self.name, len(self), len(self.headings))

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def starts(self) -> Array:
        return np.cumsum([0, *map(len, self.frames)])

    @cached_property
    def _headings(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for heading in (heading for frame in self.frames for heading in frame.headings):
            found.setdefault(column_key(heading), heading)
        return found

    @property
    def headings(self) -> list[str]:
        return list(self._headings.values())

    def has(self, heading: str) -> bool:
        return column_key(heading) in self._headings

    def column(self, heading: str, everywhere: bool = True) -> pa.StringArray:
        """Unless it must be `everywhere`, it is empty in a file that lacks it."""
        parts = []
        for frame in self.frames:
            place = frame.places.get(column_key(heading))
            if place is None and everywhere:
                raise InputError(
                    f"{frame.file} has no column '{heading}'. "
                    + suggest(heading, frame.headings[:50])
                )
            parts.append(pa.repeat("", len(frame)) if place is None else frame.columns[place])
        return pa.concat_arrays(parts)

    def place(self, row: int) -> tuple[Frame, int]:
        """Its file, and its place there."""
        number = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.frames[number], row - int(self.starts[number])

    def where(self, row: int) -> str:
        frame, own = self.place(row)
        return frame.where(own)
