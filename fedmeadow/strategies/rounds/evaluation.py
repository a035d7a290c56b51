"""Global scores from what the clients report."""

import json
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, MetricRecord, RecordDict

from fedmeadow.common.data.source import MOST_CLASSES
from fedmeadow.common.protocol import wire
from fedmeadow.common.tasks.metrics import LARGEST_LOSS, Confusion, Tally
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.rounds.exchange import read_metrics

_LARGEST_AVERAGED = 1e200  # times any number of examples, it cannot overflow
_LARGEST_FLOAT32 = 3.5e38
_ROUNDING = 1e-4


def count_examples(metrics: Mapping[str, float], announced: int | None = None) -> int:
    count = metrics[wire.EXAMPLES]
    if not 0 <= count < 2**40 or count != int(count):
        raise ValueError(f"it reports {count} examples")
    if announced is not None and count != announced:
        raise ValueError(f"it reports {int(count):,} examples, and it announced {announced:,}")
    return int(count)


def check_training_metrics(metrics: Mapping[str, float]) -> None:
    """Our clients compute in float32. An overflowed loss is left out of the mean, not refused."""
    for key, value in metrics.items():
        if _LARGEST_FLOAT32 < abs(value) < math.inf:
            raise ValueError(f"it reports {key} = {value:g}")


def check_scores(scores: Mapping[str, float]) -> None:
    """One of our clients' accuracies and losses, as it reports them for a model."""
    for key, value in scores.items():
        largest = 1 if "accuracy" in key else LARGEST_LOSS if "loss" in key else math.inf
        if not (math.isfinite(value) and -_ROUNDING <= value <= largest + _ROUNDING):
            raise ValueError(f"it reports {key} = {value:g}")
    for kind in ("", "personal_"):
        if (f"{kind}accuracy" in scores) != (f"{kind}loss" in scores):
            raise ValueError(f"it reports only one of {kind}accuracy and {kind}loss")


@dataclass
class MetricMeans:
    """Each reported number, averaged over the examples behind it."""

    _terms: dict[str, list[tuple[float, int]]] = field(default_factory=dict)

    def add(self, metrics: Mapping[str, float], examples: int) -> None:
        for key, value in metrics.items():
            if examples and key != wire.EXAMPLES and abs(value) < _LARGEST_AVERAGED:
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
        confusion = Confusion.from_json(str(details[f"{split}-{wire.CONFUSION}"]))
        if any(max(pair) >= classes or count >= 2**40 for pair, count in confusion.counts.items()):
            raise ValueError("its confusion counts are impossible")
        rows = json.loads(str(details[f"{split}-{wire.BY_DOMAIN}"]))
        tallies = [(int(count), int(right), float(loss)) for count, right, loss in rows]
        totals = [sum(tally[place] for tally in tallies) for place in (0, 1)]
        if totals != [confusion.counts.total(), confusion.right] or not all(
            0 <= right <= count and -_ROUNDING <= loss <= count * (LARGEST_LOSS + _ROUNDING)
            for count, right, loss in tallies
        ):
            raise ValueError("its scores by domain are impossible")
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
    """One model's scores, and whom they cover. Without a `scene` the clients are not ours."""

    federation: FederationInfo | None = None
    test: SplitScores = field(default_factory=SplitScores)
    validation: SplitScores = field(default_factory=SplitScores)
    means: MetricMeans = field(default_factory=MetricMeans)
    by_client: dict[str, tuple[SplitScores, SplitScores]] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # asked, but not covered; and why

    def add(self, name: str, content: RecordDict) -> None:
        metrics = read_metrics(content)
        known = self.federation.counts.get(name) if self.federation else None
        examples = count_examples(metrics, sum(known.test.values()) if known else None)
        if self.federation:
            check_scores(metrics)
        if self.federation or wire.DETAILS in content:
            self.add_details(name, content)
        self.means.add(metrics, examples)

    def add_details(self, name: str, content: RecordDict) -> None:
        details, federation = content.config_records[wire.DETAILS], self.federation
        classes = len(federation.spec.classes) if federation else MOST_CLASSES
        scores = {split: SplitScores.read(details, split, classes) for split in wire.SPLITS}
        for split, own in scores.items() if federation and name in federation.counts else ():
            assert federation is not None
            if +own.confusion.true_counts() != getattr(federation.counts[name], split):
                raise ValueError(f"its confusion counts are not of the {split} set it announced")
        self._include(name, scores["test"], scores["validation"])

    def without(self, clients: Container[str]) -> "Evaluation":
        kept = Evaluation(self.federation)
        for name, scores in self.by_client.items():
            if name not in clients:
                kept._include(name, *scores)
        return kept

    def of_client(self, name: str) -> tuple[int, float | None]:
        """Its number of test examples, and the accuracy on them."""
        test = self.by_client[name][0] if name in self.by_client else SplitScores()
        return test.confusion.counts.total(), test.accuracy

    def accuracies(self) -> dict[str, float]:
        pooled = {"accuracy": self.test.accuracy, "validation_accuracy": self.validation.accuracy}
        return {key: score for key, score in pooled.items() if score is not None}

    def to_record(self) -> MetricRecord:
        missing = {"unscored-clients": len(self.missing)} if self.missing else {}
        return MetricRecord({**self.means.result(), **self.accuracies(), **missing})

    def _include(self, name: str, test: SplitScores, validation: SplitScores) -> None:
        self.by_client[name] = test, validation
        self.test.add(test)
        self.validation.add(validation)
