"""The engine, with a Flower Strategy's four methods doing the training and the evaluation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Strategy

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol import wire
from fedmeadow.strategies.rounds.engine import Engine
from fedmeadow.strategies.rounds.evaluation import Evaluation
from fedmeadow.strategies.rounds.exchange import exchange
from fedmeadow.strategies.rounds.state import ServerState
from fedmeadow.strategies.rounds.training import TrainResult


@dataclass(frozen=True)
class ThroughStrategy(Engine):
    """For someone else's Strategy, and for a subclass of ours that overrides those methods."""

    strategy: Strategy
    accepted: Callable[[], Mapping[str, int]]  # as far as the Strategy keeps track of that

    def train(self, state: ServerState, evaluate_first: bool) -> tuple[ServerState, TrainResult]:
        context = self.context
        number = state.round + 1
        arrays = wire.to_record(state.model)
        config = ConfigRecord({**context.train_config})
        messages = self.strategy.configure_train(number, arrays, config, context.grid)
        replies = exchange(context.grid, messages, context.timeout)
        trained, metrics = self.strategy.aggregate_train(number, replies)
        if trained is None:
            raise RunError(f"No usable reply to round {number}.")
        state = ServerState.of(number, wire.view_record(trained), context.parts, self.accepted())
        return state, TrainResult(cast(dict[str, float], dict(metrics or {})))

    def evaluate(self, number: int, model: Arrays, variant: ModelSpec | None) -> Evaluation:
        context = self.context
        config = ConfigRecord({**context.evaluate_config})
        if variant:
            config[wire.VARIANT] = variant.label
        arrays = wire.to_record(model)
        messages = self.strategy.configure_evaluate(number, arrays, config, context.grid)
        replies = exchange(context.grid, messages, context.timeout)
        return Evaluation(metrics=self.strategy.aggregate_evaluate(number, replies))
