"""What a user has said about how to read a source."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.column_roles import find_column, heading_key
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.text import some

NONE = "none"  # as a column's name: there is no such column, whatever the headings say
MEANINGS = ("path", "label", "site", "split", "group")


@dataclass(frozen=True)
class Reading:
    data: Data = field(default_factory=Data)
    # An experiment of format 1 keeps its examples, also where we can now read more of a folder.
    first_format: bool = False

    def column(self, meaning: str) -> str:
        heading = getattr(self.data, f"{'path' if meaning == 'image' else meaning}_column")
        return heading if isinstance(heading, str) else ""

    @property
    def finding_columns(self) -> list[str]:
        return self.data.label_column if isinstance(self.data.label_column, list) else []

    @property
    def several(self) -> bool:
        """Whether the user says that an example may have several labels."""
        data = self.data
        return bool(data.task == "multi-label" or data.label_separator or self.finding_columns)

    @cached_property
    def named(self) -> dict[str, str]:
        return {m: self.column(m) for m in MEANINGS if self.column(m) not in ("", NONE)}

    @cached_property
    def known_labels(self) -> frozenset[str]:
        """Names that the user has written out, and so means, however odd they look."""
        return frozenset(map(class_key, (*self.data.classes, *self.data.rename)))

    @property
    def stamp(self) -> list[object]:
        """All that changes what a reader returns."""
        data = self.data
        joined = sorted(name for name in self.known_labels if set(name) & set("|;,"))
        findings = [data.task, data.label_separator, data.uncertain, self.finding_columns, joined]
        return [*map(self.column, MEANINGS), self.first_format, *findings]

    def find(self, origin: object, headings: Sequence[str], meaning: str) -> int | None:
        wanted = self.column(meaning)
        if wanted == NONE:
            return None
        if wanted and headings.count(wanted) == 1:
            return headings.index(wanted)
        place = find_column(origin, headings, meaning, wanted)
        taken = map(heading_key, self.named.values())
        return (
            None
            if place is None or (not wanted and heading_key(headings[place]) in taken)
            else place
        )

    def find_findings(self, origin: object, headings: Sequence[str]) -> list[int | None]:
        return [
            headings.index(one)
            if headings.count(one) == 1
            else find_column(origin, headings, "label", one)
            for one in self.finding_columns
        ]

    def check_has_named(self, origin: object, headings: Sequence[str]) -> None:
        has = f"It has: {some(filter(None, headings), 20)}." if headings else ""
        places = self.find_findings(origin, headings)
        if None in places:
            lacking = self.finding_columns[places.index(None)]
            raise InputError(
                f"data.label-column: {origin} has no column '{lacking}'. {has}".strip()
            )
        for meaning, heading in self.named.items():
            if self.find(origin, headings, meaning) is None:
                raise InputError(
                    f"data.{meaning}-column: {origin} has no column '{heading}'. {has}".strip()
                )


USUAL = Reading()
