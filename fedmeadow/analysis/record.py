"""What a run left behind, as a report reads it."""

from dataclasses import dataclass, field
from typing import Any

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
