"""Any composition of parts as a Flower Strategy. It only adapts the round engine to Flower."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from logging import INFO
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common.logger import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.settings import flatten
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol import wire
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.channel.base import Steps, resume
from fedmeadow.strategies.channel.clients import log_warning, logged_warnings, send
from fedmeadow.strategies.channel.participation import Participation
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.release.ending import end_run
from fedmeadow.strategies.rounds.context import RoundContext, ServerState, compose
from fedmeadow.strategies.rounds.engine import Engine
from fedmeadow.strategies.rounds.evaluation import Evaluation, EvaluationRound
from fedmeadow.strategies.rounds.sampling import Sampling
from fedmeadow.strategies.rounds.training import TrainingRound, TrainResult

_FLOWER_METHODS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


class ComposedStrategy(Strategy):
    """A Flower Strategy that runs the given methods together.

    Args:
        parts: The methods.
        fraction_train: The share of the clients that train in each round.
        fraction_evaluate: The share that scores each round's model.
        min_available_nodes: How many nodes of other people's ClientApp are waited for.
        seed: It draws the clients, and seeds the methods.
        trainer: Someone else's Strategy that runs the rounds. The parts can then only finish.
    """

    # Flower splits an exchange into two calls. These wait for the second.
    _training: Steps[tuple[ServerState, TrainResult]]
    _evaluating: Steps[Evaluation]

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
        self.fraction_train = fraction_train
        self.fraction_evaluate = fraction_evaluate
        self.min_available_nodes = min_available_nodes
        self.seed = seed
        self.trainer = trainer
        self._sampling()  # which checks them
        self.parts: list[Part] = []
        for part in parts:
            self.add(part)
        self.accepted: dict[str, int] = {}  # each client's last round whose reply was used

    def add(self, part: Part) -> None:
        """Add a method, or raise InputError if it does not go with the others."""
        if self.trainer and not part.declares.finish_only:
            wrapped = type(self.trainer).__name__
            raise InputError(f"'{part.name}' changes training, so it cannot wrap {wrapped}.")
        self.parts = compose([*self.parts, part], self.seed)

    def summary(self) -> None:
        log(INFO, "\t├──> Methods: %s", parts_to_json(self.parts))
        log(INFO, "\t└──> Share of clients in a round: %g", self.fraction_train)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.trainer:
            return self.trainer.configure_train(server_round, arrays, config, grid)
        context = RoundContext(self.parts, grid, self._sampling(), train_config=config)
        model = wire.view_record(arrays)
        state = ServerState.of(server_round - 1, model, self.parts, self.accepted)
        self._training = context.channels.plain.steps(TrainingRound(context, state))
        return next(self._training)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self.trainer:
            return self.trainer.aggregate_train(server_round, list(replies))
        state, result = resume(self._training, replies)
        self.accepted = dict(state.accepted)
        return wire.to_record(state.model), _training_metrics(result)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.trainer:
            return self.trainer.configure_evaluate(server_round, arrays, config, grid)
        context = RoundContext(self.parts, grid, self._sampling(), evaluate_config=config)
        variants = {variant.label: variant for variant in context.variants if variant}
        variant = variants.get(str(config.get(wire.VARIANT)))
        exchange = EvaluationRound(context, server_round, wire.view_record(arrays), variant)
        self._evaluating = context.channels.plain.steps(exchange)
        return next(self._evaluating)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self.trainer:
            return self.trainer.aggregate_evaluate(server_round, list(replies))
        evaluation = resume(self._evaluating, replies)
        _warn_of_failures(evaluation.participation)
        return evaluation.to_record()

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
        """Run the rounds as Flower does, and then the finishes and the personal models.

        The scores after the last finish stand under round `num_rounds + 1`.
        """
        log(INFO, "Starting %s strategy:", type(self).__name__)
        self.summary()
        self.accepted = {}
        result = Result()
        engine = self._engine(
            RoundContext(
                self.parts,
                grid,
                self._sampling(),
                timeout,
                omit_frozen=True,
                train_config=train_config or {},
                evaluate_config=evaluate_config or {},
            )
        )

        def keep(number: int, model: Arrays, evaluation: Evaluation | None) -> None:
            result.arrays = wire.to_record(model)
            scores = evaluation and evaluation.to_record()
            if scores:
                result.evaluate_metrics_clientapp[number] = scores
            central = evaluate_fn(number, result.arrays) if evaluate_fn else None
            if central is not None:
                result.evaluate_metrics_serverapp[number] = central

        start = state = engine.begin(wire.from_record(initial_arrays))
        for advice in engine.advice(start):
            log_warning(advice)
        scored = None
        keep(0, start.model, scored)
        for state, done in engine.rounds(start, num_rounds, due=lambda _number: True):
            metrics = _training_metrics(done.training)
            result.train_metrics_clientapp[state.round] = metrics
            self.accepted = dict(state.accepted)
            scored = done.evaluation
            keep(state.round, done.scored, scored)
            shown = result.evaluate_metrics_clientapp.get(state.round, metrics)
            log(INFO, "[ROUND %s/%s] %s", state.round, num_rounds, shown)
        personal = any(part.personalises for part in self.parts)
        released = end_run(engine, state, scored, release=personal).models[0]
        if len(released.stages) > 1:
            keep(num_rounds + 1, released.model, released.evaluation)
        return result

    def _sampling(self) -> Sampling:
        return Sampling(
            self.fraction_train, self.fraction_evaluate, self.min_available_nodes, self.seed
        )

    def _engine(self, context: RoundContext) -> Engine:
        def is_ours(name: str) -> bool:
            return getattr(getattr(self, name), "__func__", None) is getattr(ComposedStrategy, name)

        if self.trainer is None and all(map(is_ours, _FLOWER_METHODS)):
            return Engine(context, logged_warnings())
        return _ThroughStrategy(context, logged_warnings(), self)


@dataclass(frozen=True)
class _ThroughStrategy(Engine):
    """The engine, with a Strategy's four methods doing the training and the evaluation.

    That is for someone else's Strategy, and for a subclass of ours that overrides those methods.
    """

    strategy: ComposedStrategy

    def train(self, state: ServerState, evaluate_first: bool) -> tuple[ServerState, TrainResult]:
        context = self.context
        number = state.round + 1
        arrays = wire.to_record(state.model)
        config = ConfigRecord({**context.train_config})
        messages = self.strategy.configure_train(number, arrays, config, context.grid)
        replies = send(context.grid, messages, context.timeout)
        trained, metrics = self.strategy.aggregate_train(number, replies)
        if trained is None:
            raise RunError(f"No usable reply to round {number}.")
        model = wire.view_record(trained)
        state = ServerState.of(number, model, context.parts, self.strategy.accepted)
        return state, TrainResult(cast(dict[str, float], dict(metrics or {})))

    def evaluate(self, number: int, model: Arrays, variant: ModelSpec | None) -> Evaluation:
        context = self.context
        config = ConfigRecord({**context.evaluate_config})
        if variant:
            config[wire.VARIANT] = variant.label
        arrays = wire.to_record(model)
        messages = self.strategy.configure_evaluate(number, arrays, config, context.grid)
        replies = send(context.grid, messages, context.timeout)
        metrics = self.strategy.aggregate_evaluate(number, replies)
        return Evaluation(context.federation, metrics=metrics)


def _training_metrics(result: TrainResult) -> MetricRecord:
    _warn_of_failures(result.participation)
    numbers: dict[str, Any] = {**result.metrics, **flatten(result.logs)}
    return MetricRecord(numbers)


def _warn_of_failures(participation: Participation) -> None:
    if participation.failures:
        log_warning(f"Left out: {list_failures(participation.failures)}")
