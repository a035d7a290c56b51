"""Global scores from what the clients report."""

import json
import math
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, MetricRecord, RecordDict

from fedmeadow.common import wire
from fedmeadow.common.data.source import MOST_CLASSES
from fedmeadow.common.metrics import Confusion, Tally
from fedmeadow.strategies.exchange import read_metrics


def count_examples(metrics: dict[str, float]) -> int:
    count = metrics[wire.EXAMPLES]
    if not 0 <= count < 2**40 or count != int(count):
        raise ValueError(f"it reports {count} examples")
    return int(count)


@dataclass
class MetricMeans:
    """Each reported number, averaged over the examples behind it."""

    _terms: dict[str, list[tuple[float, int]]] = field(default_factory=dict)

    def add(self, metrics: dict[str, float], examples: int) -> None:
        for key, value in metrics.items():
            if examples and key != wire.EXAMPLES and math.isfinite(value):
                self._terms.setdefault(key, []).append((value, examples))

    def result(self) -> dict[str, float]:
        return {
            key: math.fsum(value * n for value, n in terms) / sum(n for _, n in terms)
            for key, terms in self._terms.items()
        }


@dataclass
class SplitScores:
    confusion: Confusion = field(default_factory=Confusion)
    _tallies: list[list[Tally]] = field(default_factory=list)  # by client, then by domain

    @classmethod
    def read(cls, details: ConfigRecord, split: str, classes: int) -> "SplitScores":
        rows = json.loads(str(details[f"{split}-{wire.BY_DOMAIN}"]))
        tallies = [(int(count), int(right), float(loss)) for count, right, loss in rows]
        if not all(0 <= right <= count and math.isfinite(loss) for count, right, loss in tallies):
            raise ValueError("its scores by domain are impossible")
        confusion = Confusion.from_json(str(details[f"{split}-{wire.CONFUSION}"]))
        if any(max(pair) >= classes or count >= 2**40 for pair, count in confusion.counts.items()):
            raise ValueError("its confusion counts are impossible")
        return cls(confusion, [tallies])

    def add(self, other: "SplitScores") -> None:
        self.confusion.add(other.confusion)
        self._tallies += other._tallies

    @property
    def accuracy(self) -> float | None:
        return self.confusion.accuracy

    def by_domain(self) -> dict[int, tuple[float, float]]:
        """The accuracy and the mean loss on each domain that was scored."""
        sums = (
            map(math.fsum, zip(*rows, strict=True)) for rows in zip(*self._tallies, strict=False)
        )
        return {d: (right / n, loss / n) for d, (n, right, loss) in enumerate(sums) if n}


@dataclass
class Evaluation:
    classes: int = MOST_CLASSES
    clients: int = 0
    test: SplitScores = field(default_factory=SplitScores)
    validation: SplitScores = field(default_factory=SplitScores)
    means: MetricMeans = field(default_factory=MetricMeans)
    # Each client's number of test examples, and its accuracy on them.
    by_client: dict[str, tuple[int, float | None]] = field(default_factory=dict)

    def add(self, name: str, content: RecordDict) -> None:
        metrics = read_metrics(content)
        examples = count_examples(metrics)
        self.add_details(name, content)
        self.means.add(metrics, examples)

    def add_details(self, name: str, content: RecordDict) -> None:
        if details := content.config_records.get(wire.DETAILS):  # other people's clients send none
            test, validation = (SplitScores.read(details, s, self.classes) for s in wire.SPLITS)
            self.test.add(test)
            self.validation.add(validation)
            self.by_client[name] = test.confusion.counts.total(), test.accuracy
        self.clients += 1

    def to_record(self) -> MetricRecord:
        pooled = {"accuracy": self.test.accuracy, "validation_accuracy": self.validation.accuracy}
        known = {key: score for key, score in pooled.items() if score is not None}
        return MetricRecord({**self.means.result(), **known})
