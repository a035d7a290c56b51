"""The one round loop, followed by the finishes. `Strategy.start` and a run both drive it."""

import json
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp import Grid
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from fedmeadow.common.arrays import Arrays, nest
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.outputs import gives_finite_outputs
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol import wire
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.contract.part import Part, has_global_head, in_order, policy_of
from fedmeadow.strategies.contract.views import Outcome
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.rounds.coverage import Coverage
from fedmeadow.strategies.rounds.evaluation import Evaluation, check_scores
from fedmeadow.strategies.rounds.exchange import (
    Attendance,
    NamedGrid,
    TooFewRepliesError,
    absent_clients,
    client_names,
    exchange,
    federation_info,
    read_metrics,
)
from fedmeadow.strategies.rounds.queries import PartsClients, Queries

if TYPE_CHECKING:
    from fedmeadow.strategies.composed import ComposedStrategy


@dataclass(frozen=True)
class Done:
    """A completed round."""

    number: int
    arrays: ArrayRecord  # the global model, to train on from
    served: ArrayRecord  # the model that was scored, if any was
    metrics: MetricRecord
    scores: MetricRecord | None
    evaluation: Evaluation | None
    earlier: Evaluation | None  # the last round's, if it rode on this one
    attendance: Attendance
    logs: dict[str, dict[str, Any]]
    seconds: float


@dataclass(frozen=True)
class ReleasedModel:
    """One of the models that a run releases, after and before the finishes."""

    spec: ModelSpec | None
    model: Arrays
    trained: Arrays

    @property
    def replaced(self) -> Arrays:
        """The trained arrays that are not in the model."""
        return {k: array for k, array in self.trained.items() if self.model.get(k) is not array}


@dataclass(frozen=True)
class Delivery:
    reported: dict[str, dict[str, float]]  # by client: how the models serve it
    missed: dict[str, str]  # the clients that did not get them, and why


def describe_undelivered(missed: Mapping[str, str]) -> str:
    return (
        f"The release did not reach {list_failures(missed)}. The scores by client leave that "
        "out. Resume the run to deliver the models."
    )


@dataclass(frozen=True)
class Loop:
    strategy: "ComposedStrategy"
    grid: Grid
    note: Callable[[str], None]
    caveat: Callable[[str], None]  # for what changes the model, or the meaning of a score
    timeout: float | None = None
    train_config: ConfigRecord = field(default_factory=ConfigRecord)
    evaluate_config: ConfigRecord = field(default_factory=ConfigRecord)

    def __post_init__(self) -> None:
        self.strategy.meet(self.grid)

    @property
    def variants(self) -> Sequence[ModelSpec | None]:
        """The models to release. None stands for the whole global model."""
        policy = policy_of(self.strategy.parts)
        return policy.variants if policy else [None]

    def begin(self, model: Arrays) -> Arrays:
        self.strategy.accepted = {}
        for part in in_order(self.strategy.parts):
            part.state = {}
            model = part.begin(model)
        return model

    def advice(self, model: Arrays) -> list[str]:
        return [
            f"{part.name}: {text}" for part in self.strategy.parts for text in part.advise(model)
        ]

    def rounds(
        self, arrays: ArrayRecord, numbers: range, due: Callable[[int], bool], ride: bool
    ) -> Iterator[Done]:
        """The rounds that are `due` are evaluated, if there is a global model.

        With `ride`, a model that the next round sends to everyone anyway is scored on that message.
        """
        strategy = self.strategy
        scorable = has_global_head(strategy.parts, finished=False)
        ride = ride and scorable and strategy.fraction_train == 1 and not self.variants[0]
        for number in numbers:
            start, config = time.perf_counter(), self.train_config
            if riding := ride and number > 1 and due(number - 1):
                config = ConfigRecord({**config, wire.SCORE_FIRST: True})
            before, (arrays, metrics) = arrays, self._train(number, arrays, config)
            attendance, served = strategy.attendance, arrays
            earlier = self._ridden(number - 1, before) if riding else None
            scores = evaluation = None
            if scorable and due(number) and not (ride and number < numbers[-1]):
                served, scores, evaluation = self._score(number, arrays)
            seconds = time.perf_counter() - start
            yield Done(
                number,
                arrays,
                served,
                metrics or MetricRecord(),
                scores,
                evaluation,
                earlier,
                attendance,
                strategy.logs,
                seconds,
            )

    def _ridden(self, number: int, arrays: ArrayRecord) -> Evaluation | None:
        """A site whose training failed sent no scores with it, but can still give them."""
        evaluation = self.strategy.evaluation
        if evaluation.missing.keys() - absent_clients(self.grid):
            return self._score(number, arrays)[2]
        self._name_unscored(number, evaluation.missing)
        return evaluation

    def _score(
        self, number: int, arrays: ArrayRecord
    ) -> tuple[ArrayRecord, MetricRecord | None, Evaluation | None]:
        """The model that was scored, and its scores. Too few replies cost only those."""
        strategy = self.strategy
        try:
            if spec := self.variants[0]:
                arrays = wire.to_record(self.serve(wire.from_record(arrays), spec, decisive=False))
            scores = self.evaluate(number, arrays, spec)
            if strategy.attendance.asked:
                strategy.attendance.require("its evaluation", strategy.quorum)
        except TooFewRepliesError as error:
            self.note(f"Round {number} is not scored. {error}")
            return arrays, None, None
        self._name_unscored(number, strategy.evaluation.missing)
        return arrays, scores, strategy.evaluation

    def _name_unscored(self, number: int, missing: Mapping[str, str]) -> None:
        if missing:
            self.note(f"The scores after round {number} leave out {list_failures(missing)}.")

    def _train(
        self, number: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> tuple[ArrayRecord, MetricRecord | None]:
        """A cohort that falls short because sites went away is drawn again without them."""
        strategy, gone = self.strategy, absent_clients(self.grid)
        while True:
            messages = strategy.configure_train(number, arrays, config, self.grid)
            try:
                replies = exchange(self.grid, messages, self.timeout)
                trained, metrics = strategy.aggregate_train(number, replies)
            except TooFewRepliesError as error:
                if strategy.fraction_train == 1 or absent_clients(self.grid) <= gone:
                    raise
                gone |= absent_clients(self.grid)
                self.note(f"Round {number} was drawn again. {error}")
                continue
            if trained is None:
                raise RunError(f"No usable reply to round {number}.")
            return trained, metrics

    def await_absent(self) -> None:
        """The finishes and the final scores are worth a second wait."""
        if isinstance(self.grid, NamedGrid):
            self.grid.await_absent()

    def serve(self, model: Arrays, spec: ModelSpec | None, decisive: bool = True) -> Arrays:
        """One of `variants`, from the global model."""
        if not ((policy := policy_of(self.strategy.parts)) and spec):
            return model
        return policy.serve(model, spec, self._clients(policy, spec, decisive))

    def require_finite(self, trained: Arrays, spec: ModelSpec | None) -> None:
        if not self._is_finite(trained, spec):
            raise RunError(
                "Training diverged: the outputs of the global model are not finite, so it is not "
                "released. Start a new run with a lower learning rate at the clients or the server."
            )

    def _is_finite(self, model: Arrays, spec: ModelSpec | None) -> bool:
        federation = federation_info(self.grid)
        return federation is None or gives_finite_outputs(spec or federation.spec, model)

    def evaluate(
        self, number: int, arrays: ArrayRecord, spec: ModelSpec | None
    ) -> MetricRecord | None:
        strategy, config = self.strategy, self.evaluate_config
        if spec:
            config = ConfigRecord({**config, wire.MODEL: spec.label})
        messages = list(strategy.configure_evaluate(number, arrays, config, self.grid))
        return strategy.aggregate_evaluate(number, exchange(self.grid, messages, self.timeout))

    def finishes(self, model: Arrays, spec: ModelSpec | None) -> Iterator[tuple[str, Arrays]]:
        """Each finish's name, and the model after it. Those that belong to training go first."""
        for part in sorted(self.strategy.parts, key=lambda part: part.finish_only):
            try:
                if (finished := part.finish(model, self._clients(part, spec))) is None:
                    continue
                if finished is not model and not self._is_finite(finished, spec):
                    raise FloatingPointError("its model's outputs are not finite")
            except (ArithmeticError, np.linalg.LinAlgError, LinAlgError) as error:
                raise RunError(
                    f"The finish of '{part.name}' failed: {str(error).rstrip('.')}. A run's rounds "
                    "are saved, and it can be resumed with other settings for its finish, or "
                    "with another finish."
                ) from error
            if finished is model and part.fits_head:
                self.caveat(f"'{part.name}' could not fit a head, so the head is as it was.")
            model = finished
            yield part.name, model

    def measure(self, one: ReleasedModel) -> dict[str, dict[str, Any]]:
        """The findings of the parts that measure, by name."""
        outcome = Outcome(
            one.trained, one.model, partial(self.serve, spec=one.spec), self.queries.census
        )
        return {
            part.name: findings
            for part in self.strategy.parts
            if (findings := part.measure(outcome, self._clients(part, one.spec)))
        }

    def release(
        self, models: Sequence[ReleasedModel], only: Container[str] | None = None
    ) -> Delivery:
        """Hand out the models. Each client makes its personal one, and says how both serve it."""
        reported: dict[str, dict[str, float]] = {}

        def use(name: str, content: RecordDict) -> None:
            check_scores(scores := read_metrics(content))
            reported[name] = scores

        policy, counts = policy_of(self.strategy.parts), self.queries.class_counts
        names = [name for name in self.queries.names.values() if only is None or name in only]
        handed, everyone = {name: policy and policy.handed(name) for name in names}, Attendance()
        for one in (one for one in models if one.spec in handed.values()):
            extras = nest(wire.TRAINED, one.replaced) | {wire.POOLED_COUNTS: counts}
            config: dict[str, str | int] = {
                wire.PARTS: parts_to_json(self.strategy.parts),
                wire.TRAINED: json.dumps(list(one.trained)),
                wire.ROUND: max(self.strategy.accepted.values(), default=0),
                wire.REPLY_BYTES: 0,
            }
            takers = self.queries.about(one.spec, {n for n in handed if handed[n] == one.spec})
            attendance = takers.ask(wire.RELEASE, takers.requests(one.model, extras, config), use)
            everyone.asked |= attendance.asked
            everyone.used += attendance.used
            everyone.failures |= attendance.failures
        if only is None:
            everyone.require("the release", self.strategy.quorum)
        return Delivery(reported, dict(sorted(everyone.failures.items())))

    @cached_property
    def queries(self) -> Queries:
        strategy = self.strategy
        names = client_names(self.grid, strategy.min_available_nodes)
        coverage = Coverage(federation_info(self.grid), strategy.quorum, self.caveat)
        return Queries(self.grid, names, self.timeout, self.note, coverage, strategy.accepted)

    def _clients(self, part: Part, spec: ModelSpec | None, decisive: bool = True) -> PartsClients:
        queries = self.queries
        if not decisive:
            coverage = replace(queries.coverage, disclose=self.note, decisive=False)
            queries = replace(queries, coverage=coverage)
        if spec is None:
            return PartsClients(queries, part)
        able = {name for name in queries.names.values() if part.federation.can_run(name, spec)}
        return PartsClients(queries.about(spec, able), part)
