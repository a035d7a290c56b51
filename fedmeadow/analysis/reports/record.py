"""What one run left behind, from which its report and its model card are made."""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedmeadow.common.config.data_table import KINDS
from fedmeadow.common.config.settings import flatten
from fedmeadow.common.tasks.summary import Details, Summary
from fedmeadow.common.text import some


@dataclass(frozen=True)
class Record:
    """A run's summary, its details, its lines of metrics and the text of its config.toml."""

    summary: Summary
    details: Details | None  # None unless it was completed
    rounds: list[dict[str, Any]]
    config: str
    damage: list[str] = field(default_factory=list)  # to the files that it was read from

    @property
    def caveats(self) -> list[str]:
        """The run's caveats, and then those on its files."""
        return list(dict.fromkeys([*self.summary.caveats, *self.damage]))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its config.toml by dotted key, or nothing if that is damaged, as a caveat then says."""
        try:
            settings = flatten(tomllib.loads(self.config))
        except (RecursionError, ValueError):
            return {}
        return settings if settings.get("data.kind", "auto") in ("auto", *KINDS) else {}

    @property
    def is_real(self) -> bool:
        """Whether it ran on real sites. Of an earlier release, only the clients' names tell."""
        if self.summary.real_sites is not None:
            return self.summary.real_sites
        are_dealt = all(re.fullmatch(r"client-\d+", site.name) for site in self.summary.clients)
        return not are_dealt and self.settings.get("partition.scheme") != "column"

    @property
    def has_sites(self) -> bool:
        """Whether its clients are sites, real or simulated, and not made up."""
        return self.is_real or self.settings.get("partition.scheme") == "column"

    def curve(self, key: str, factor: float = 1.0) -> dict[int, float]:
        """Return one value of the metrics, times `factor`, for each round that has it."""
        logged = [line for line in self.rounds if line.get(key) is not None]
        return {line["round"]: factor * line[key] for line in logged}

    def partial_curves(self, key: str, factor: float) -> dict[str, dict[int, float]]:
        """Return a test score of the rounds that lack some clients, by a label that names those."""
        curves: dict[str, dict[int, float]] = {}
        for line in self.rounds:
            score = line.get("partial", {}).get(key)
            if score is not None:
                label = f"test, without {some(line['unscored'], 50)}"
                curves.setdefault(label, {})[line["round"]] = factor * score
        return curves

    def total(self, key: str) -> float:
        """Return the sum of one value of the metrics over all rounds."""
        return sum(self.curve(key).values())
