"""Confusion counts, which add up across clients, and the scores made from them."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from fedmeadow.common.arrays import Array


@dataclass
class Confusion:
    """How often each (true, predicted) pair of classes occurred. Sparse: most pairs never do."""

    counts: Counter[tuple[int, int]] = field(default_factory=Counter)

    @classmethod
    def of(cls, labels: Array, predictions: Array) -> Self:
        return cls(Counter(zip(labels.tolist(), predictions.tolist(), strict=True)))

    @classmethod
    def from_json(cls, text: str) -> Self:
        cells = json.loads(text)
        if not all(type(number) is int and number >= 0 for cell in cells for number in cell):
            raise ValueError("confusion counts must be whole numbers, 0 or more")
        return cls(Counter({(true, predicted): count for true, predicted, count in cells}))

    def to_json(self) -> str:
        return json.dumps([[*pair, count] for pair, count in sorted(self.counts.items())])

    def add(self, other: Self) -> None:
        self.counts.update(other.counts)

    @property
    def accuracy(self) -> float | None:
        """None, not 0, if nothing was scored."""
        right = sum(count for (true, predicted), count in self.counts.items() if true == predicted)
        return right / total if (total := self.counts.total()) else None
