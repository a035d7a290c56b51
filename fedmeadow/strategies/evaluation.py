"""Global scores from what the clients report."""

import math
from dataclasses import dataclass, field

from flwr.app import MetricRecord, RecordDict

from fedmeadow.common import wire
from fedmeadow.common.metrics import Confusion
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
class Evaluation:
    test: Confusion = field(default_factory=Confusion)
    validation: Confusion = field(default_factory=Confusion)
    means: MetricMeans = field(default_factory=MetricMeans)

    def add(self, _name: str, content: RecordDict) -> None:
        metrics = read_metrics(content)
        examples = count_examples(metrics)
        details = content.config_records.get(wire.DETAILS)  # other people's clients send none
        test, validation = (
            Confusion.from_json(str(details[key]) if details else "[]")
            for key in (wire.TEST_CONFUSION, wire.VALIDATION_CONFUSION)
        )
        self.test.add(test)
        self.validation.add(validation)
        self.means.add(metrics, examples)

    def to_record(self) -> MetricRecord:
        pooled = {"accuracy": self.test.accuracy, "validation_accuracy": self.validation.accuracy}
        known = {key: score for key, score in pooled.items() if score is not None}
        return MetricRecord({**self.means.result(), **known})
