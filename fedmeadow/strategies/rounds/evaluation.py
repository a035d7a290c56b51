"""A model's global scores, from what the clients report."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from flwr.app import MetricRecord, RecordDict

from fedmeadow.common.arrays import Array, Arrays, Shapes, nest, unnest
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.codec import decode_evaluate_reply
from fedmeadow.common.protocol.messages import EvaluateReply, EvaluateRequest
from fedmeadow.common.protocol.wire import SPLITS
from fedmeadow.common.tasks.base import Task
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import SplitScores
from fedmeadow.strategies.channel.base import Exchange
from fedmeadow.strategies.channel.participation import Participation
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.reported import (
    DenseScores,
    MetricMeans,
    check_announced,
    check_scores,
    score_bytes,
)

# It scores the same model again, without the clients that it is given with their reasons.
Retake = Callable[[Mapping[str, str]], "Evaluation"]


@dataclass
class Evaluation:
    """One model's scores, and whom they cover.

    Attributes:
        metrics: The means of the clients' numbers, if any replied. Other people's clients and
            Strategies give only these.
        by_client: The scores of each client that it covers, on its test and validation examples.
        final: Whether it may open a sealed test set.
    """

    federation: FederationInfo
    participation: Participation = field(default_factory=Participation)
    metrics: MetricRecord | None = None
    by_client: dict[str, tuple[SplitScores, SplitScores]] = field(default_factory=dict)
    final: bool = False

    @cached_property
    def test(self) -> SplitScores:
        """The scores on the test examples of all clients that it covers."""
        return self._no_scores()

    @cached_property
    def validation(self) -> SplitScores:
        """The scores on their validation examples."""
        return self._no_scores()

    @property
    def sealed(self) -> bool:
        """Whether it leaves the test set unopened."""
        return self.federation.experiment.evaluate.sealed and not self.final

    @property
    def missing(self) -> dict[str, str]:
        """The clients that were asked but are not covered, and why."""
        failures = self.participation.failures
        return {name: reason for name, reason in failures.items() if name not in self.by_client}

    def add_scores(self, client: str, sent: Arrays) -> None:
        """Include one client's statistics. Raise ValueError if they cannot be."""
        test, validation = self._read(sent)
        known = self.federation.census.counts.get(client)
        if known:
            _check_counts(test, {} if self.sealed else known.test, "test")
            _check_counts(validation, known.validation, "validation")
        self.include(client, test, validation)

    def include(self, client: str, test: SplitScores, validation: SplitScores) -> None:
        """Include one client's statistics as they are."""
        self.by_client[client] = test, validation
        self.test.add(test)
        self.validation.add(validation)

    def counts(self, split: str, client: str | None = None) -> Array:
        """Return the examples that it has scored in each cell, at one client or at all."""
        both = (self.test, self.validation) if client is None else self.by_client[client]
        counts = both[SPLITS.index(split)].statistic.counts()
        return np.array([counts.get(cell, 0) for cell in range(len(self.federation.task.cells))])

    def of_client(self, name: str) -> tuple[int | None, float | None]:
        """Return a client's test examples and its basic score, if it has announced its counts."""
        if name not in self.federation.census.counts:
            return None, None
        test = self.by_client[name][0] if name in self.by_client else self._no_scores()
        answers = sum(test.statistic.counts().values())
        return answers // self.federation.task.answers_each, test.basic

    def scores(self) -> dict[str, float]:
        """Return the task's running scores that are defined, on test and on validation examples."""
        if not self.by_client:
            return {}
        validation = nest("validation_", self.validation.statistic.scores())
        scores = self.test.statistic.scores() | validation
        return {key: score for key, score in scores.items() if score is not None}

    def to_record(self) -> MetricRecord | None:
        """Return it as a Flower Strategy reports it, or None if nobody replied."""
        if self.metrics is None:
            return None
        missing = {"unscored-clients": len(self.missing)} if self.missing else {}
        return MetricRecord({**self.metrics, **self.scores(), **missing})

    # When clients are missing

    def can_be_asked_again(self, absent: Collection[str]) -> bool:
        """Say whether a second evaluation of the same model could cover more clients."""
        return any(name not in absent for name in self.missing)

    def missing_among(self, evaluations: Iterable["Evaluation"]) -> dict[str, str]:
        """Return whom to leave out of it and of the other `evaluations`, so that they compare."""
        return {name: reason for other in evaluations for name, reason in other.missing.items()}

    def without(self, clients: Collection[str]) -> "Evaluation":
        """Return the scores of all that were asked but these clients."""
        if not clients:
            return self
        kept = self._emptied()
        for name, scores in self.by_client.items():
            if name not in clients:
                kept.include(name, *scores)
        return kept

    def after_losing(self, lost: Mapping[str, str], retake: Retake) -> "Evaluation":
        """Return the scores of the clients that are left, asking them again if need be."""
        return self.without(lost)

    def _emptied(self) -> "Evaluation":
        return Evaluation(self.federation, self.participation, self.metrics, final=self.final)

    def _no_scores(self) -> SplitScores:
        scoring = self.federation.task.scoring
        return SplitScores(scoring, scoring.statistic())

    def _read(self, sent: Arrays) -> list[SplitScores]:
        scoring = self.federation.task.scoring
        return [SplitScores.read(scoring, unnest(f"{split}/", sent)) for split in SPLITS]


class SummedEvaluation(Evaluation):
    """The scores from a secure sum. `by_client` has only the names, and none can be taken out."""

    @classmethod
    def of(
        cls,
        federation: FederationInfo,
        participation: Participation,
        total: Arrays,
        final: bool = False,
    ) -> Self:
        """Return that of the clients whose replies were used. Raise ValueError if it cannot be."""
        summed = cls(federation, participation, final=final)
        test, validation = summed._read(total)
        summed.test.statistic.add(test.statistic)
        summed.validation.statistic.add(validation.statistic)
        nothing = summed._no_scores()
        summed.by_client = dict.fromkeys(participation.used, (nothing, nothing))
        keys = (federation.task.scores[0].key, "loss")
        summed.metrics = MetricRecord(dict(zip(keys, test.by_domain().get(0, ()), strict=False)))
        participation.held = summed.counts("test")
        return summed

    def can_be_asked_again(self, absent: Collection[str]) -> bool:
        """Say no, since a second sum would differ from this one by just those that it lacks."""
        return False

    def missing_among(self, evaluations: Iterable[Evaluation]) -> dict[str, str]:
        """Return only whom it lacks itself. Evaluations of other clients lose their scores."""
        return self.missing

    def without(self, clients: Collection[str]) -> Evaluation:
        """Return it if it lacks just these clients, and otherwise no scores."""
        return self if self.missing.keys() == set(clients) else self._emptied()

    def after_losing(self, lost: Mapping[str, str], retake: Retake) -> Evaluation:
        """Return a new sum of the clients that are left."""
        return retake(self.missing | dict(lost))


class EvaluationRound(Exchange[Evaluation]):
    """The clients score a model on their test and validation examples.

    Args:
        context: That of the run.
        number: The round, which draws the clients.
        model: The global model, or that `variant` of it.
        variant: Only the clients that can run it are asked.
        final: The decision of a final score, which opens a sealed test set.
        left_out: Clients that are not to be asked, with the reason.
    """

    title = "the scores"

    def __init__(
        self,
        context: RoundContext,
        number: int,
        model: Arrays,
        variant: ModelSpec | None,
        final: Decision | None = None,
        left_out: Mapping[str, str] | None = None,
    ) -> None:
        federation = context.federation
        able = context.clients()
        if variant:
            able = {node: name for node, name in able.items() if federation.can_run(name, variant)}
        self._drawn = context.sampling.evaluators(number, able)
        self._left_out = dict(left_out or {})
        self.clients = {
            node: name for node, name in self._drawn.items() if name not in self._left_out
        }
        request = EvaluateRequest(
            model=model,
            round=number,
            variant=variant.label if variant else "",
            reply_bytes=score_bytes(federation),
        )
        if final:
            request = replace(request, final=True, decision=final.model_dump_json())
        self.request = request
        self.requests = dict.fromkeys(self.clients.values(), request)
        self._federation = federation
        self._evaluation = Evaluation(federation, final=bool(final))
        self._keys = context.keys
        self._means = MetricMeans(context.keys.weight)

    def add_reply(self, client: str, content: RecordDict) -> None:
        reply = decode_evaluate_reply(content, self._keys)
        federation = self._federation
        if not self._evaluation.sealed:
            check_announced(federation, client, "test", reply.samples)
        if federation.counts_scores:
            check_scores(federation.task, reply.metrics)
            self._evaluation.add_scores(client, reply.scores)
        self._means.add(reply.metrics, reply.samples)

    def include(
        self,
        client: str,
        test: SplitScores,
        validation: SplitScores,
        samples: int,
        means: Mapping[str, float],
    ) -> None:
        """Add what a client's reply would hold, where that needs no check."""
        self._evaluation.include(client, test, validation)
        self._means.add(means, samples)

    @staticmethod
    def to_dense(reply: EvaluateReply, task: Task) -> Arrays:
        """Return a client's reply as it goes into a secure sum."""
        return DenseScores(task, brief=False).to_dense(reply.scores)

    def dense_shapes(self) -> Shapes:
        return DenseScores(self._federation.task, brief=False).shapes()

    def add_total(self, total: Arrays, participation: Participation) -> None:
        scores = DenseScores(self._federation.task, brief=False).from_dense(total)
        final = self._evaluation.final
        self._evaluation = SummedEvaluation.of(self._federation, participation, scores, final)

    def result(self, participation: Participation) -> Evaluation:
        participation.asked = dict(self._drawn)
        participation.failures = self._left_out | participation.failures
        evaluation = self._evaluation
        evaluation.participation = participation
        if participation.used and evaluation.metrics is None:
            evaluation.metrics = MetricRecord({**self._means.result()})
        return evaluation


def _check_counts(scores: SplitScores, announced: Mapping[int, int], split: str) -> None:
    if scores.statistic.counts() != announced:
        raise ValueError(f"its counts are not of the {split} set it announced")
