"""A model's global scores, from what the clients report."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from flwr.app import MetricRecord, RecordDict

from fedmeadow.common.arrays import Array, Arrays, nest, unnest
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import decode_evaluate_reply
from fedmeadow.common.protocol.messages import EvaluateRequest
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import LOSS, SplitScores
from fedmeadow.strategies.aggregation import summands
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.exchange import Attendance, Exchange, carry_out
from fedmeadow.strategies.rounds.sampling import Names
from fedmeadow.strategies.rounds.secure_sum import impossible, secure_sum

_LARGEST_AVERAGED = 1e200  # times any number of examples, it cannot overflow


def check_announced(federation: FederationInfo | None, client: str, split: str, count: int) -> None:
    if federation and (known := federation.counts.get(client)):
        announced = sum(getattr(known, split).values()) // federation.task.answers_each
        if count != announced:
            raise ValueError(f"it reports {count:,} examples, and it announced {announced:,}")


def check_scores(task: Task, scores: Mapping[str, float]) -> None:
    """Raise ValueError unless a client's basic scores and losses can be those of a model."""
    basic = task.scores[0]
    for key, value in scores.items():
        ranges = [score for score in (basic, LOSS) if score.key in key]
        if not (ranges[0].allows(value) if ranges else 0 <= value < math.inf):
            raise ValueError(f"it reports {key} = {value:g}")
    for whose in ("", "personal_"):
        if (whose + basic.key in scores) != (f"{whose}loss" in scores):
            raise ValueError(f"it reports only one of {whose}{basic.key} and {whose}loss")


def score_bytes(federation: FederationInfo | None) -> int:
    """At most, for a client's counts: three numbers for each cell of its confusion matrices."""
    if federation is None:
        return 0
    cells = 2 * len(federation.spec.cells) ** 2
    return 256 + 3 * 8 * (cells if federation.hidden else min(federation.most_scored, cells))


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
    by_client: dict[str, tuple[SplitScores, SplitScores]] = field(default_factory=dict)
    final: bool = False
    summed: bool = False  # by a secure sum, so that `by_client` has only the names

    @cached_property
    def test(self) -> SplitScores:
        """The scores on the test examples of all clients that it covers."""
        return self._no_scores()

    @cached_property
    def validation(self) -> SplitScores:
        """The scores on their validation examples."""
        return self._no_scores()

    @property
    def task(self) -> Task:
        """The task of our own clients, without which there are no such scores."""
        assert self.federation is not None
        return self.federation.task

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
        """Include one client's reply. Raise ValueError if it cannot be."""
        assert self.federation is not None
        known = self.federation.counts.get(client)
        scores = self._read(counts)
        if known:
            announced = ({} if self.sealed else known.test, known.validation)
            for split, read, held in zip(wire.SPLITS, scores, announced, strict=True):
                if read.statistic.counts() != held:
                    raise ValueError(
                        f"its confusion counts are not of the {split} set it announced"
                    )
        self._include(client, *scores)

    def add_total(self, counts: Arrays) -> None:
        """Include all the clients that `attendance` has used. Raise ValueError if it cannot be."""
        self.summed = True
        test, validation = self._read(counts)
        self.test.statistic.add(test.statistic)
        self.validation.statistic.add(validation.statistic)
        nothing = self._no_scores()
        self.by_client = dict.fromkeys(self.attendance.used, (nothing, nothing))
        means = zip((self.task.scores[0].key, "loss"), test.by_domain().get(0, ()), strict=False)
        self.metrics = MetricRecord(dict(means))
        self.attendance.held = self.counts("test")

    def counts(self, split: str, client: str | None = None) -> Array:
        """Return the examples that it has scored in each cell, at one client or at all."""
        both = (self.test, self.validation) if client is None else self.by_client[client]
        counts = both[wire.SPLITS.index(split)].statistic.counts()
        return np.array([counts.get(cell, 0) for cell in range(len(self.task.cells))])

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
        """Return its number of test examples, and the basic score on them."""
        if self.federation and self.federation.hidden:
            return None, None
        test = self.by_client[name][0] if name in self.by_client else self._no_scores()
        return sum(test.statistic.counts().values()) // self.task.answers_each, test.basic

    def scores(self) -> dict[str, float]:
        """Return the task's running scores that are defined, on test and on validation examples."""
        if self.federation is None:
            return {}
        pooled = self.test.statistic.scores() | nest(
            "validation_", self.validation.statistic.scores()
        )
        return {key: score for key, score in pooled.items() if score is not None}

    def to_record(self) -> MetricRecord | None:
        if self.metrics is None:
            return None
        missing = {"unscored-clients": len(self.missing)} if self.missing else {}
        return MetricRecord({**self.metrics, **self.scores(), **missing})

    def _no_scores(self) -> SplitScores:
        return SplitScores(self.task.scoring, self.task.scoring.statistic())

    def _read(self, counts: Arrays) -> list[SplitScores]:
        scoring = self.task.scoring
        return [SplitScores.read(scoring, unnest(f"{split}/", counts)) for split in wire.SPLITS]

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
    shapes = summands.score_shapes(federation.task, brief=False)
    task = "the scores"
    requests = dict.fromkeys(clients.values(), request)
    total, attendance = secure_sum(context, task, clients, requests, shapes)
    attendance.asked = dict(everyone)
    attendance.failures = {**(left_out or {}), **attendance.failures}
    evaluation = Evaluation(federation, attendance, final=bool(final))
    try:
        evaluation.add_total(summands.read_scores(federation.task, total, brief=False))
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
            check_scores(federation.task, reply.metrics)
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
