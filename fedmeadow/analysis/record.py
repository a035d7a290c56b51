"""What a run left behind, as a report reads it."""

from dataclasses import dataclass, field
from typing import Any

from fedmeadow.common.text import some


@dataclass(frozen=True)
class Record:
    summary: dict[str, Any]
    details: dict[str, Any] | None  # None unless it was completed
    rounds: list[dict[str, Any]]
    config: str
    damage: list[str] = field(default_factory=list)  # to the files that it was read from

    @property
    def caveats(self) -> list[str]:
        return list(dict.fromkeys([*self.summary.get("caveats", ()), *self.damage]))

    def curve(self, key: str, factor: float = 1.0) -> dict[int, float]:
        return {r["round"]: factor * r[key] for r in self.rounds if r.get(key) is not None}

    def partial_curves(self, key: str, factor: float) -> dict[str, dict[int, float]]:
        """A test score of rounds that lack some clients, a curve for each set of those."""
        curves: dict[str, dict[int, float]] = {}
        for line in self.rounds:
            accuracy = line.get("partial", {}).get(key)
            if accuracy is not None:
                label = f"test, without {some(line['unscored'], 50)}"
                curves.setdefault(label, {})[line["round"]] = factor * accuracy
        return curves

    def total(self, key: str) -> float:
        return sum(self.curve(key).values())
