"""The Flower Strategy that runs any composition of parts, one message exchange at a time."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from logging import INFO
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common.logger import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.settings import flatten
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.seeds import derive_seed, seeds_by_name
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.aggregation.aggregator import Aggregation, gather_payloads
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part, policy_of
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import Update
from fedmeadow.strategies.registry import check_composition, check_needs, parts_to_json
from fedmeadow.strategies.rounds.engine import Loop, ReleasedModel, describe_undelivered
from fedmeadow.strategies.rounds.evaluation import (
    Evaluation,
    MetricMeans,
    check_training_metrics,
    count_examples,
)
from fedmeadow.strategies.rounds.exchange import (
    Attendance,
    NamedGrid,
    absent_clients,
    client_names,
    log_warning,
    read_metrics,
)


class ComposedStrategy(Strategy):
    """`trainer` is a foreign Strategy that runs the rounds; then the parts can only finish."""

    def __init__(
        self,
        parts: Sequence[Part],
        *,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_available_nodes: int = 2,
        seed: int = 0,
        trainer: Strategy | None = None,
    ) -> None:
        if not 0 < fraction_train <= 1:
            raise InputError(f"fraction_train = {fraction_train}: it must be above 0, at most 1.")
        if not 0 <= fraction_evaluate <= 1:
            raise InputError(f"fraction_evaluate = {fraction_evaluate}: it must be from 0 to 1.")
        if trainer and (training := [part.name for part in parts if not part.finish_only]):
            raise InputError(
                f"'{training[0]}' changes training, so it cannot wrap {type(trainer).__name__}."
            )
        self.parts: list[Part] = []
        self.fraction_train = fraction_train
        self.fraction_evaluate = fraction_evaluate
        self.min_available_nodes = min_available_nodes
        self.seed = seed
        self.trainer = trainer
        for part in parts:
            self.add(part)
        self.accepted: dict[str, int] = {}  # each client's last round whose reply was used
        self.attendance = Attendance()  # of the latest exchange
        self.evaluation = Evaluation()  # the latest
        self.logs: dict[str, dict[str, Any]] = {}  # what the parts said of the latest round
        self.quorum = 0.0  # the share of a cohort that must reply; at least one
        self.spill_folder: Path | None = None  # None: the system's temporary folder
        self._model: Arrays = {}
        self._population = 0
        self._federation: FederationInfo | None = None
        self._scoring = False  # whether the latest training messages also asked for scores
        self._folding = False  # whether they let nodes add up
        self._sub_models: dict[str, SubModel] = {}

    def add(self, part: Part) -> None:
        check_composition([*self.parts, part])
        self.parts.append(part)
        part.seed, part.companions = derive_seed(self.seed, part.name), self.parts

    def meet(self, grid: Grid) -> None:
        """Tell the parts about FedMeadow's own clients, if these are such."""
        if isinstance(grid, NamedGrid):
            check_needs(self.parts, grid.federation().experiment, grid.federation().real)
            if not policy_of(self.parts):
                grid.federation().require_whole_models()
            self._federation = grid.federation()
            for part in self.parts:
                part.meet(grid.federation())

    def summary(self) -> None:
        log(INFO, "\t├──> Methods: %s", parts_to_json(self.parts))
        log(INFO, "\t└──> Share of clients in a round: %g", self.fraction_train)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.attendance = Attendance()
        if self.trainer:
            return self.trainer.configure_train(server_round, arrays, config, grid)
        names = client_names(grid, self.min_available_nodes)
        self._model, self._population = wire.view_record(arrays), len(names)
        self.meet(grid)
        cohort = {node: names[node] for node in self._cohort(server_round, names, grid)}
        records = self._deal(server_round, cohort.values(), arrays)
        common = {**config, wire.ROUND: server_round, wire.PARTS: parts_to_json(self.parts)}
        extras = (shape for part in self.parts for shape in part.expects(self._model).values())
        model_bytes = sum(array.nbytes for array in self._model.values())
        common[wire.REPLY_BYTES] = model_bytes + 4 * sum(map(math.prod, extras))
        self._scoring, self._folding = (bool(config.get(k)) for k in (wire.SCORE_FIRST, wire.FOLD))
        messages = []
        for node, name in cohort.items():
            own = ConfigRecord({**common, wire.STATE_VERSION: self.accepted.get(name, 0)})
            if sub_model := self._sub_models.get(name):
                own[wire.MODEL] = sub_model.spec.label
            content = RecordDict({**records[name], wire.CONFIG: own})
            messages.append(self.attendance.address(node, name, content, MessageType.TRAIN))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self.trainer:
            return self.trainer.aggregate_train(server_round, list(replies))
        ours = self._federation is not None
        aggregation = Aggregation(
            self.parts, self._model, self.spill_folder, self._sub_models, ours
        )
        means, self.evaluation = MetricMeans(), Evaluation(self._federation)

        def use(name: str, content: RecordDict) -> None:
            metrics = read_metrics(content)
            if not (samples := count_examples(metrics, self._announced(name))):
                raise ValueError("it has no training examples")
            if ours:
                check_training_metrics(metrics)
            records = dict(content.array_records)
            extras = wire.from_record(records.pop(wire.EXTRAS, None))
            arrays = wire.view_record(next(iter(records.values()), None))
            if self._scoring:
                self.evaluation.add_details(name, content)
            if wire.FOLDED in content and self._folding:
                aggregation.add_folded(Update(name, samples, metrics), arrays)
            else:
                aggregation.add(Update(name, samples, metrics), arrays, extras)
            means.add(metrics, samples)

        with closing(aggregation):
            self.attendance.collect(replies, use)
            self.attendance.require(f"round {server_round}", self.quorum)
            model = aggregation.result(server_round, self._population)
        self.logs, failures = aggregation.logs, self.attendance.failures
        self.evaluation.missing = {
            name: why for name, why in failures.items() if name not in self.evaluation.by_client
        }
        self.accepted |= dict.fromkeys(self.attendance.used, server_round)
        self._log_failures()
        return wire.to_record(model), MetricRecord({**means.result(), **flatten(self.logs)})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.attendance = Attendance()
        if self.trainer:
            return self.trainer.configure_evaluate(server_round, arrays, config, grid)
        numbered = ConfigRecord({**config, wire.ROUND: server_round, wire.REPLY_BYTES: 0})
        content = RecordDict({wire.ARRAYS: arrays, wire.CONFIG: numbered})
        names = client_names(grid, self.min_available_nodes)
        if (policy := policy_of(self.parts)) and wire.MODEL in config:
            spec = next(spec for spec in policy.variants if spec.label == config[wire.MODEL])
            names = {
                node: name for node, name in names.items() if policy.federation.can_run(name, spec)
            }
        return [
            self.attendance.address(node, names[node], content, MessageType.EVALUATE)
            for node in self._draw(names, self.fraction_evaluate, set(), "evaluate", server_round)
        ]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self.trainer:
            return self.trainer.aggregate_evaluate(server_round, list(replies))
        self.evaluation = Evaluation(self._federation)
        self.attendance.collect(replies, self.evaluation.add)
        self.evaluation.missing = self.attendance.failures
        self._log_failures()
        return self.evaluation.to_record() if self.attendance.used else None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """As Flower's, then the finishes and the personal models.

        The scores after the last finish stand under round `num_rounds + 1`.
        """
        log(INFO, "Starting %s strategy:", type(self).__name__)
        self.summary()
        loop = Loop(
            self,
            grid,
            note=log_warning,
            caveat=log_warning,
            timeout=timeout,
            train_config=train_config or ConfigRecord(),
            evaluate_config=evaluate_config or ConfigRecord(),
        )
        result = Result(arrays=wire.to_record(loop.begin(wire.from_record(initial_arrays))))
        for advice in loop.advice(wire.from_record(result.arrays)):
            log_warning(advice)

        def keep(number: int, arrays: ArrayRecord, scores: MetricRecord | None) -> None:
            result.arrays = arrays
            if scores:
                result.evaluate_metrics_clientapp[number] = scores
            if evaluate_fn and (central := evaluate_fn(number, arrays)) is not None:
                result.evaluate_metrics_serverapp[number] = central

        keep(0, result.arrays, None)
        latest = result.arrays
        for done in loop.rounds(latest, range(1, num_rounds + 1), lambda _number: True, ride=False):
            log(INFO, "[ROUND %s/%s] %s", done.number, num_rounds, done.scores or done.metrics)
            result.train_metrics_clientapp[done.number] = done.metrics
            latest = done.arrays
            keep(done.number, done.served, done.scores)
        personal = any(part.personalises for part in self.parts)
        finished: list[ReleasedModel] = []
        loop.await_absent()
        for spec in loop.variants if personal else loop.variants[:1]:
            model = trained = loop.serve(wire.from_record(latest), spec)
            loop.require_finite(trained, spec)
            for _, model in loop.finishes(trained, spec):
                if not finished:
                    arrays = wire.to_record(model)
                    keep(num_rounds + 1, arrays, loop.evaluate(num_rounds + 1, arrays, spec))
            finished.append(ReleasedModel(spec, model, trained))
        if personal and (missed := loop.release(finished).missed):
            log_warning(describe_undelivered(missed))
        return result

    def _deal(
        self, server_round: int, cohort: Iterable[str], whole: ArrayRecord
    ) -> dict[str, dict[str, ArrayRecord]]:
        """Each client's arrays. A piece is cut once, however many clients get it."""

        def records(sub_model: SubModel | None) -> dict[str, ArrayRecord]:
            model = {
                wire.ARRAYS: wire.to_record(sub_model.cut(self._model)) if sub_model else whole
            }
            payloads = gather_payloads(self.parts, sub_model)
            return model | {wire.EXTRAS: wire.to_record(payloads)} if payloads else model

        if not (policy := policy_of(self.parts)):
            return dict.fromkeys(cohort, records(None))
        specs = {name: policy.federation.assigned[name] for name in cohort}
        sub_models = {spec: policy.sub_model(spec, server_round) for spec in set(specs.values())}
        pieces = {spec: records(sub_model) for spec, sub_model in sub_models.items()}
        self._sub_models = {name: sub_models[spec] for name, spec in specs.items()}
        return {name: pieces[spec] for name, spec in specs.items()}

    def _cohort(self, server_round: int, names: dict[int, str], grid: Grid) -> list[int]:
        if any(part.pools_data for part in self.parts):
            return [min(names, key=names.__getitem__)]
        draw, absent = partial(self._draw, names, self.fraction_train), absent_clients(grid)
        cohort = draw(absent, "cohort", server_round)
        if absent:
            unbroken = set(draw(set(), "cohort", server_round)) - set(cohort)
            self.attendance.passed_over = sorted(names[node] for node in unbroken)
        return cohort

    def _announced(self, client: str) -> int | None:
        """The examples that it must have trained on, if the handshake says."""
        known = self._federation.counts.get(client) if self._federation else None
        if known is None or any(part.pools_data for part in self.parts):
            return None
        return sum(known.train.values())

    def _draw(
        self, names: dict[int, str], fraction: float, absent: set[str], *purpose: str | int
    ) -> list[int]:
        """A lottery by name, so node ids and the order of joining do not matter."""
        ticket = seeds_by_name(self.seed, *purpose)
        size = max(math.floor(fraction * len(names) + 0.5), 1) if fraction else 0
        return heapq.nsmallest(
            size, names, lambda node: (names[node] in absent, ticket(names[node]))
        )

    def _log_failures(self) -> None:
        if self.attendance.failures:
            log_warning(f"Left out: {list_failures(self.attendance.failures)}")
