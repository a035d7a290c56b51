"""The arguments that Flower's Strategies share, and that ours take too."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, fields
from typing import Any, Self

from flwr.app import MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, Strategy

from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RecordKeys
from fedmeadow.strategies.rounds.sampling import Sampling

MetricsAggregator = Callable[[list[RecordDict], str], MetricRecord]


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The arguments of Flower's `FedAvg`, under its names and with its meanings."""

    fraction_train: float = 1.0
    fraction_evaluate: float = 1.0
    min_train_nodes: int = 1
    min_evaluate_nodes: int = 1
    min_available_nodes: int = 2
    weighted_by_key: str = wire.EXAMPLES
    arrayrecord_key: str = wire.ARRAYS
    configrecord_key: str = wire.CONFIG
    train_metrics_aggr_fn: MetricsAggregator | None = None
    evaluate_metrics_aggr_fn: MetricsAggregator | None = None

    def __post_init__(self) -> None:
        self.sampling(seed=0)  # which checks the shares

    @classmethod
    def of(cls, strategy: Strategy | None) -> Self:
        """Return those of someone else's Strategy, or the defaults if it has none."""
        if not isinstance(strategy, FedAvg):
            return cls()
        return cls(**{field.name: getattr(strategy, field.name) for field in fields(cls)})

    @property
    def keys(self) -> RecordKeys:
        """The names in the messages of training and of evaluation."""
        return RecordKeys(self.arrayrecord_key, self.configrecord_key, self.weighted_by_key)

    def sampling(self, seed: int) -> Sampling:
        """Return the lottery that they describe."""
        return Sampling(
            self.fraction_train,
            self.fraction_evaluate,
            self.min_available_nodes,
            seed,
            min_train_nodes=self.min_train_nodes,
            min_evaluate_nodes=self.min_evaluate_nodes,
        )


def with_arguments(strategy: Strategy, given: Mapping[str, Any]) -> Strategy:
    """Return someone else's Strategy, or a copy of it that has the `given` arguments."""
    if given and isinstance(strategy, FedAvg):
        strategy = copy(strategy)
        vars(strategy).update(given)
        return strategy
    unheard = sorted(given.keys() - {"min_available_nodes"})  # our own queries wait for those
    if unheard:
        raise InputError(
            f"{type(strategy).__name__} runs the rounds, and would never hear of {unheard[0]}. "
            "Give that to the innermost Strategy."
        )
    return strategy
