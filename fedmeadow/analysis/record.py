"""What a run left behind, as a report reads it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Record:
    summary: dict[str, Any]
    details: dict[str, Any] | None  # None unless it was completed
    rounds: list[dict[str, Any]]
    config: str

    def curve(self, key: str, factor: float = 1.0) -> dict[int, float]:
        return {r["round"]: factor * r[key] for r in self.rounds if r.get(key) is not None}

    def total(self, key: str) -> float:
        return sum(self.curve(key).values())
