"""The one round loop, followed by the finishes. `Strategy.start` and a run both drive it."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedmeadow.common import wire
from fedmeadow.common.arrays import Arrays, nest
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.exchange import (
    Attendance,
    absent_clients,
    client_names,
    exchange,
    read_metrics,
)
from fedmeadow.strategies.part import Part, dealer_of, has_global_head, in_order
from fedmeadow.strategies.queries import PartsClients, Queries
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.views import Outcome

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
    earlier_scores: MetricRecord | None  # the last round's, if they rode on this one
    attendance: Attendance
    logs: dict[str, dict[str, Any]]
    seconds: float


@dataclass(frozen=True)
class Finished:
    """One of the models that a run releases, after and before the finishes."""

    spec: ModelSpec | None
    model: Arrays
    trained: Arrays


@dataclass(frozen=True)
class Loop:
    strategy: "ComposedStrategy"
    grid: Grid
    note: Callable[[str], None]
    timeout: float | None = None
    train_config: ConfigRecord = field(default_factory=ConfigRecord)
    evaluate_config: ConfigRecord = field(default_factory=ConfigRecord)

    def __post_init__(self) -> None:
        self.strategy.meet(self.grid)

    @property
    def variants(self) -> Sequence[ModelSpec | None]:
        """The models to release. None stands for the whole global model."""
        dealer = dealer_of(self.strategy.parts)
        return dealer.variants if dealer else [None]

    def begin(self, model: Arrays) -> Arrays:
        self.strategy.accepted = {}
        for part in in_order(self.strategy.parts):
            part.state = {}
            model = part.begin(model)
        return model

    def advise(self, model: Arrays) -> None:
        for part in self.strategy.parts:
            for advice in part.advise(model):
                self.note(f"{part.name}: {advice}")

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
            arrays, metrics = self._train(number, arrays, config)
            attendance = strategy.attendance
            served, scores = arrays, None
            earlier = strategy.evaluation.to_record() if riding else None
            if scorable and due(number) and not (ride and number < numbers[-1]):
                try:
                    if spec := self.variants[0]:
                        served = wire.to_record(self.serve(wire.from_record(arrays), spec))
                    scores = self.evaluate(number, served, spec)
                except RunError as error:
                    self.note(f"Round {number} is not scored. {error}")
            seconds = time.perf_counter() - start
            yield Done(
                number,
                arrays,
                served,
                metrics or MetricRecord(),
                scores,
                earlier,
                attendance,
                strategy.logs,
                seconds,
            )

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
            except RunError as error:
                if strategy.fraction_train == 1 or absent_clients(self.grid) <= gone:
                    raise
                gone |= absent_clients(self.grid)
                self.note(f"Round {number} was drawn again. {error}")
                continue
            if trained is None:
                raise RunError(f"No usable reply to round {number}.")
            return trained, metrics

    def serve(self, model: Arrays, spec: ModelSpec | None) -> Arrays:
        """One of `variants`, from the global model."""
        dealer = dealer_of(self.strategy.parts)
        return dealer.serve(model, spec, self._clients(dealer, spec)) if dealer and spec else model

    def evaluate(
        self, number: int, arrays: ArrayRecord, spec: ModelSpec | None
    ) -> MetricRecord | None:
        strategy, config = self.strategy, self.evaluate_config
        if spec:
            config = ConfigRecord({**config, wire.MODEL: spec.label})
        messages = list(strategy.configure_evaluate(number, arrays, config, self.grid))
        scores = strategy.aggregate_evaluate(number, exchange(self.grid, messages, self.timeout))
        if failures := strategy.attendance.failures:
            self.note(f"The scores after round {number} leave out {list_failures(failures)}.")
        return scores

    def finishes(self, model: Arrays, spec: ModelSpec | None) -> Iterator[tuple[str, Arrays]]:
        """Each finish's name, and the model after it. Those that belong to training go first."""
        for part in sorted(self.strategy.parts, key=lambda part: part.finish_only):
            finished = part.finish(model, self._clients(part, spec))
            if finished is not None:
                model = finished
                yield part.name, model

    def measure(self, one: Finished) -> dict[str, dict[str, Any]]:
        """The findings of the parts that measure, by name."""
        outcome = Outcome(
            one.trained, one.model, partial(self.serve, spec=one.spec), self.queries.census
        )
        return {
            part.name: findings
            for part in self.strategy.parts
            if (findings := part.measure(outcome, self._clients(part, one.spec)))
        }

    def release(self, models: Sequence[Finished]) -> dict[str, dict[str, float]]:
        """Hand out the models. Each client makes its personal one, and says how both serve it."""
        reported: dict[str, dict[str, float]] = {}

        def use(name: str, content: RecordDict) -> None:
            scores = read_metrics(content)
            if not all(map(math.isfinite, scores.values())):
                raise ValueError("its scores are not finite")
            reported[name] = scores

        dealer, counts = dealer_of(self.strategy.parts), self.queries.class_counts
        failure = None
        handed = {name: dealer and dealer.handed(name) for name in self.queries.names.values()}
        for one in (one for one in models if one.spec in handed.values()):
            replaced = {k: a for k, a in one.trained.items() if one.model.get(k) is not a}
            extras = nest(wire.TRAINED, replaced) | {wire.POOLED_COUNTS: counts}
            config: dict[str, str | int] = {
                wire.PARTS: parts_to_json(self.strategy.parts),
                wire.TRAINED: json.dumps(list(one.trained)),
                wire.ROUND: max(self.strategy.accepted.values(), default=0),
                wire.REPLY_BYTES: 0,
            }
            takers = self.queries.about(one.spec, {n for n in handed if handed[n] == one.spec})
            try:
                takers.ask(wire.RELEASE, "the release", one.model, extras, config, use)
            except RunError as error:  # other models' clients may still be there
                failure = error
                self.note(str(error))
        if failure and not reported:
            raise failure
        return reported

    @cached_property
    def queries(self) -> Queries:
        names = client_names(self.grid, self.strategy.min_available_nodes)
        return Queries(self.grid, names, self.timeout, self.note, self.strategy.accepted)

    def _clients(self, part: Part, spec: ModelSpec | None) -> PartsClients:
        if spec is None:
            return PartsClients(self.queries, part)
        able = {name for name in self.queries.names.values() if part.scene.can_run(name, spec)}
        return PartsClients(self.queries.about(spec, able), part)
