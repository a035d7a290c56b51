"""A model's global scores, from what the clients report."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from flwr.app import MetricRecord, RecordDict

from fedmeadow.common.arrays import Array, Arrays, unnest
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import decode_evaluate_reply
from fedmeadow.common.protocol.messages import EvaluateRequest
from fedmeadow.common.tasks.metrics import LARGEST_LOSS, ROUNDING, SplitScores
from fedmeadow.common.tasks.statistics.decision import Decision
from fedmeadow.strategies.aggregation import summands
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.exchange import Attendance, Exchange, carry_out
from fedmeadow.strategies.rounds.sampling import Names
from fedmeadow.strategies.rounds.secure_sum import impossible, secure_sum

_LARGEST_AVERAGED = 1e200  # times any number of examples, it cannot overflow


def check_announced(federation: FederationInfo | None, client: str, split: str, count: int) -> None:
    if federation and (known := federation.counts.get(client)):
        announced = sum(getattr(known, split).values()) // federation.spec.answers_each
        if count != announced:
            raise ValueError(f"it reports {count:,} examples, and it announced {announced:,}")


def check_scores(scores: Mapping[str, float]) -> None:
    """One of our clients' accuracies and losses, as it reports them for a model."""
    for key, value in scores.items():
        largest = 1 if "accuracy" in key else LARGEST_LOSS if "loss" in key else math.inf
        if not (math.isfinite(value) and -ROUNDING <= value <= largest + ROUNDING):
            raise ValueError(f"it reports {key} = {value:g}")
    for kind in ("", "personal_"):
        if (f"{kind}accuracy" in scores) != (f"{kind}loss" in scores):
            raise ValueError(f"it reports only one of {kind}accuracy and {kind}loss")


def score_bytes(federation: FederationInfo | None) -> int:
    """At most, for a client's counts: three numbers for each cell of its confusion matrices."""
    if federation is None:
        return 0
    cells = 2 * len(federation.spec.cells) ** 2
    return 3 * 8 * (cells if federation.hidden else min(federation.most_scored, cells))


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
class Evaluation:
    """One model's scores, and whom they cover. Other people's clients give only `metrics`."""

    federation: FederationInfo | None = None
    attendance: Attendance = field(default_factory=Attendance)
    metrics: MetricRecord | None = None  # the means of the clients' numbers, if any replied
    test: SplitScores = field(default_factory=SplitScores)
    validation: SplitScores = field(default_factory=SplitScores)
    by_client: dict[str, tuple[SplitScores, SplitScores]] = field(default_factory=dict)
    final: bool = False
    summed: bool = False  # by a secure sum, so that `by_client` has only the names

    @property
    def sealed(self) -> bool:
        """Whether it leaves the test set unopened."""
        return bool(
            self.federation and self.federation.experiment.evaluate.sealed and not self.final
        )

    @property
    def missing(self) -> dict[str, str]:
        """The clients that were asked but are not covered, and why."""
        return {k: why for k, why in self.attendance.failures.items() if k not in self.by_client}

    def add_scores(self, client: str, counts: Arrays) -> None:
        assert self.federation is not None
        task = self.federation.task
        known = self.federation.counts.get(client)
        scores = {split: task.read_scores(unnest(f"{split}/", counts)) for split in wire.SPLITS}
        for split, own in scores.items() if known else ():
            announced = {} if split == "test" and self.sealed else getattr(known, split)
            if +own.confusion.true_counts() != announced:
                raise ValueError(f"its confusion counts are not of the {split} set it announced")
        self._include(client, scores["test"], scores["validation"])

    def add_total(self, counts: Arrays) -> None:
        """Of all the clients that `attendance` has used. Raises ValueError if it cannot be."""
        assert self.federation is not None
        task = self.federation.task
        self.summed = True
        test, validation = (task.read_scores(unnest(f"{split}/", counts)) for split in wire.SPLITS)
        self.test = replace(test, tallies=[])
        self.validation = replace(validation, tallies=[])
        self.by_client = dict.fromkeys(self.attendance.used, (SplitScores(), SplitScores()))
        means = zip(("accuracy", "loss"), test.by_domain().get(0, ()), strict=False)
        self.metrics = MetricRecord(dict(means))
        self.attendance.held = self.counts("test")

    def counts(self, split: str, client: str | None = None) -> Array:
        """The examples of each class that it has scored, at one client or at all."""
        assert self.federation is not None
        both = (self.test, self.validation) if client is None else self.by_client[client]
        true = both[wire.SPLITS.index(split)].confusion.true_counts()
        return np.array([true[cell] for cell in range(len(self.federation.spec.cells))])

    def without(self, clients: Collection[str]) -> "Evaluation":
        """Nothing can be taken out of a secure sum, so one of other clients gives no scores."""
        kept = Evaluation(self.federation, self.attendance, self.metrics, final=self.final)
        if self.summed:
            return self if self.missing.keys() == set(clients) else kept
        if not clients:
            return self
        for name, scores in self.by_client.items():
            if name not in clients:
                kept._include(name, *scores)
        return kept

    def of_client(self, name: str) -> tuple[int | None, float | None]:
        """Its number of test examples, and the accuracy on them."""
        if self.federation and self.federation.hidden:
            return None, None
        test = self.by_client[name][0] if name in self.by_client else SplitScores()
        each = self.federation.spec.answers_each if self.federation else 1
        return test.confusion.counts.total() // each, test.accuracy

    def accuracies(self) -> dict[str, float]:
        pooled = {
            "accuracy": self.test.accuracy,
            "balanced_accuracy": self.test.balanced_accuracy,
            "validation_accuracy": self.validation.accuracy,
            "validation_balanced_accuracy": self.validation.balanced_accuracy,
        }
        return {key: score for key, score in pooled.items() if score is not None}

    def to_record(self) -> MetricRecord | None:
        if self.metrics is None:
            return None
        missing = {"unscored-clients": len(self.missing)} if self.missing else {}
        return MetricRecord({**self.metrics, **self.accuracies(), **missing})

    def _include(self, name: str, test: SplitScores, validation: SplitScores) -> None:
        self.by_client[name] = test, validation
        self.test.add(test)
        self.validation.add(validation)


def score_model(
    context: RoundContext,
    number: int,
    model: Arrays,
    variant: ModelSpec | None,
    final: Decision | None = None,
    left_out: Mapping[str, str] | None = None,
) -> Evaluation:
    """As `evaluation_round`. A secure sum can leave out clients, which are given with the cause."""
    federation = context.federation
    if not (federation and context.privacy.secure):
        steps = evaluation_round(context, number, model, variant, final)
        return carry_out(steps, context.grid, context.timeout)
    everyone, request = _request(context, number, model, variant, final)
    if not everyone:
        return Evaluation(federation)
    clients = {node: name for node, name in everyone.items() if name not in (left_out or {})}
    shapes = summands.score_shapes(len(federation.spec.cells), brief=False)
    task = "the scores"
    requests = dict.fromkeys(clients.values(), request)
    total, attendance = secure_sum(context, task, clients, requests, shapes)
    attendance.asked = dict(everyone)
    attendance.failures = {**(left_out or {}), **attendance.failures}
    evaluation = Evaluation(federation, attendance, final=bool(final))
    try:
        evaluation.add_total(summands.read_scores(total, brief=False))
    except ValueError as error:
        raise impossible(task, error) from None
    return evaluation


def evaluation_round(
    context: RoundContext,
    number: int,
    model: Arrays,
    variant: ModelSpec | None,
    final: Decision | None = None,
) -> Exchange[Evaluation]:
    """`model` is the global one, or that `variant` of it. A `final` score has its decision."""
    federation = context.federation
    clients, request = _request(context, number, model, variant, final)
    evaluation = Evaluation(federation, final=bool(final))
    means = MetricMeans()
    requests = dict.fromkeys(clients.values(), request)
    encoder = context.encoder()
    replies = yield evaluation.attendance.address(clients, requests, encoder)

    def use(client: str, content: RecordDict) -> None:
        reply = decode_evaluate_reply(content)
        if federation:
            if not evaluation.sealed:
                check_announced(federation, client, "test", reply.samples)
            check_scores(reply.metrics)
            evaluation.add_scores(client, reply.scores)
        means.add(reply.metrics, reply.samples)

    evaluation.attendance.collect(replies, use)
    if evaluation.attendance.used:
        evaluation.metrics = MetricRecord({**means.result()})
    return evaluation


def _request(
    context: RoundContext,
    number: int,
    model: Arrays,
    variant: ModelSpec | None,
    final: Decision | None,
) -> tuple[Names, EvaluateRequest]:
    federation = context.federation
    clients = context.clients()
    if federation and variant:
        clients = {n: name for n, name in clients.items() if federation.can_run(name, variant)}
    label = variant.label if variant else ""
    size = score_bytes(federation)
    request = EvaluateRequest(model=model, round=number, variant=label, reply_bytes=size)
    if final:
        request = replace(request, final=True, decision=final.model_dump_json())
    return context.sampling.evaluators(number, clients), request
