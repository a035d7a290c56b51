"""A comparison's rows as its tables and curves see them, and how they are laid out by setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedmeadow.analysis.reports.record import Record
from fedmeadow.common.text import spell

Line = Mapping[str, Any]  # of comparison.csv


@dataclass(frozen=True)
class Entry:
    """A row of the comparison, with its completed runs.

    Attributes:
        tuned: The keys that trials chose, with their values.
        edges: Those of them whose value is at an end of its grid.
    """

    label: str
    method: str
    varied: Mapping[str, Any]
    line: Line
    records: Sequence[Record]
    failures: Sequence[str] = ()
    tuned: Mapping[str, Any] = field(default_factory=dict)
    edges: Sequence[str] = ()

    def curves(self, key: str, factor: float) -> dict[int, list[float]]:
        """Return each seed's value, by round. The released model's stands after the last."""
        curves = [record.curve(key, factor) for record in self.records]
        for curve, record in zip(curves, self.records, strict=True):
            released = record.summary.value(key)
            if released is not None:
                curve[record.summary.rounds + 1] = factor * released
        shared = set.intersection(*map(set, curves)) if curves else set()
        return {number: [curve[number] for curve in curves] for number in sorted(shared)}


def setting_keys(entries: Sequence[Entry]) -> list[str]:
    """Return the varied keys that every row has. Their values are a paper's columns."""
    return [key for key in entries[0].varied if all(key in entry.varied for entry in entries)]


def by_setting(entries: Sequence[Entry]) -> dict[str, dict[str, Entry]]:
    """Return the entries by the title of their setting, and then by the name of their method.

    A key that only some methods read is part of their names.
    """
    keys = setting_keys(entries)
    endings = [key.rpartition(".")[2] for key in keys]
    titles = endings if len(set(endings)) == len(keys) else keys
    settings: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        values = (spell(entry.varied[key]) for key in keys)
        title = ", ".join(f"{name}={value}" for name, value in zip(titles, values, strict=True))
        others = [f"{key}={spell(value)}" for key, value in entry.varied.items() if key not in keys]
        settings.setdefault(title, {})[" ".join([entry.method, *others])] = entry
    return settings
