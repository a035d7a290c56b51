"""The one round loop, followed by the finishes. `Strategy.start` and a run both drive it."""

import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedmeadow.common import wire
from fedmeadow.common.arrays import Arrays, nest
from fedmeadow.common.errors import RunError
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.exchange import Attendance, client_names, exchange, read_metrics
from fedmeadow.strategies.part import has_global_head
from fedmeadow.strategies.queries import PartsClients, Queries
from fedmeadow.strategies.registry import parts_to_json

if TYPE_CHECKING:
    from fedmeadow.strategies.composed import ComposedStrategy


@dataclass(frozen=True)
class Done:
    """A completed round."""

    number: int
    arrays: ArrayRecord
    metrics: MetricRecord
    scores: MetricRecord | None
    attendance: Attendance
    logs: dict[str, dict[str, Any]]
    seconds: float


@dataclass(frozen=True)
class Loop:
    strategy: "ComposedStrategy"
    grid: Grid
    note: Callable[[str], None]
    timeout: float | None = None
    train_config: ConfigRecord = field(default_factory=ConfigRecord)
    evaluate_config: ConfigRecord = field(default_factory=ConfigRecord)

    def begin(self, model: Arrays) -> Arrays:
        self.strategy.accepted = {}
        for part in self.strategy.parts:
            part.state = {}
            model = part.begin(model)
        return model

    def advise(self, model: Arrays) -> None:
        for part in self.strategy.parts:
            for advice in part.advise(model):
                self.note(f"{part.name}: {advice}")

    def rounds(self, arrays: ArrayRecord, numbers: range, evaluate_every: int) -> Iterator[Done]:
        """The last round is always evaluated, if there is a global model."""
        strategy = self.strategy
        scorable = has_global_head(strategy.parts, finished=False)
        for number in numbers:
            start = time.perf_counter()
            messages = strategy.configure_train(number, arrays, self.train_config, self.grid)
            replies = exchange(self.grid, messages, self.timeout)
            trained, metrics = strategy.aggregate_train(number, replies)
            if trained is None:
                raise RunError(f"No usable reply to round {number}.")
            arrays, attendance = trained, strategy.attendance
            due = number == numbers[-1] or (evaluate_every and number % evaluate_every == 0)
            scores = self.evaluate(number, arrays) if due and scorable else None
            seconds = time.perf_counter() - start
            yield Done(
                number,
                arrays,
                metrics or MetricRecord(),
                scores,
                attendance,
                strategy.logs,
                seconds,
            )

    def evaluate(self, number: int, arrays: ArrayRecord) -> MetricRecord | None:
        strategy = self.strategy
        messages = list(
            strategy.configure_evaluate(number, arrays, self.evaluate_config, self.grid)
        )
        scores = strategy.aggregate_evaluate(number, exchange(self.grid, messages, self.timeout))
        if failures := strategy.attendance.failures:
            self.note(f"The scores after round {number} leave out {list_failures(failures)}.")
        return scores

    def finishes(self, model: Arrays) -> Iterator[tuple[str, Arrays]]:
        """Each finish's name, and the model after it. Those that belong to training go first."""
        for part in sorted(self.strategy.parts, key=lambda part: part.finish_only):
            finished = part.finish(model, PartsClients(self.queries, part))
            if finished is not None:
                model = finished
                yield part.name, model

    def release(self, model: Arrays, trained: Arrays) -> dict[str, dict[str, float]]:
        """Hand out the model. Each client makes its personal one, and reports how both serve it."""
        reported: dict[str, dict[str, float]] = {}

        def use(name: str, content: RecordDict) -> None:
            scores = read_metrics(content)
            if not all(map(math.isfinite, scores.values())):
                raise ValueError("its scores are not finite")
            reported[name] = scores

        replaced = {name: array for name, array in trained.items() if model.get(name) is not array}
        extras = nest(wire.TRAINED, replaced) | {wire.POOLED_COUNTS: self.queries.class_counts}
        config: dict[str, str | int] = {
            wire.PARTS: parts_to_json(self.strategy.parts),
            wire.TRAINED: json.dumps(list(trained)),
            wire.ROUND: max(self.strategy.accepted.values(), default=0),
            wire.REPLY_BYTES: 0,
        }
        self.queries.ask(wire.RELEASE, "the release", model, extras, config, use)
        return reported

    @cached_property
    def queries(self) -> Queries:
        names = client_names(self.grid, self.strategy.min_available_nodes)
        return Queries(self.grid, names, self.timeout, self.note, self.strategy.accepted)
