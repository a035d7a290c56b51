"""The methods as Flower Strategies, by their papers' names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import nn

from fedmeadow.common.errors import InputError
from fedmeadow.strategies.attached.mixed.federation import OwnWidths
from fedmeadow.strategies.attached.mixed.mixture import Mixture
from fedmeadow.strategies.attached.mixed.models import Factory
from fedmeadow.strategies.composed import ComposedStrategy
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.flower.arguments import Arguments, MetricsAggregator, with_arguments
from fedmeadow.strategies.registry import make_part


class _Method(ComposedStrategy):
    method: str

    def __init__(
        self,
        strategy: Strategy | None = None,
        *,
        model: Callable[[], nn.Module] | None = None,
        seed: int | None = None,
        fraction_train: float | None = None,
        fraction_evaluate: float | None = None,
        min_train_nodes: int | None = None,
        min_evaluate_nodes: int | None = None,
        min_available_nodes: int | None = None,
        weighted_by_key: str | None = None,
        arrayrecord_key: str | None = None,
        configrecord_key: str | None = None,
        train_metrics_aggr_fn: MetricsAggregator | None = None,
        evaluate_metrics_aggr_fn: MetricsAggregator | None = None,
        **options: Any,
    ) -> None:
        """Add this method to a Strategy.

        The arguments from `fraction_train` on are those of Flower's `FedAvg`. One that is not given
        is taken from `strategy`, if there is one.

        Args:
            strategy: One of ours or one of Flower's. By default it is FedAvg. A method that acts
                only after training can follow any. The others take its nodes, its config and its
                server step, and refuse one that has its own rule of aggregation.
            model: Makes your own module, as its class does. A method with a client half needs it
                to work with your own ClientApp, on which you call `attach`.
            seed: It draws the clients and seeds the methods. By default it is 0.
            fraction_train: The share of the clients that train in each round, by default 1.
            fraction_evaluate: The share that scores each round's model, by default 1.
            min_train_nodes: The fewest that train, whatever the share. By default it is 1.
            min_evaluate_nodes: The fewest that score, unless that share is 0. By default it is 1.
            min_available_nodes: How many nodes of your own ClientApp are waited for, by default 2.
            weighted_by_key: The metric by which a reply counts, by default "num-examples".
            arrayrecord_key: The record in which a message holds the model, by default "arrays".
            configrecord_key: The record in which it holds the config, by default "config".
            train_metrics_aggr_fn: Makes a round's metrics from the contents of the replies that
                were used, and `weighted_by_key`. By default each single number is averaged.
            evaluate_metrics_aggr_fn: Does the same for an evaluation.
            **options: The keys of the method's table, with underscores for dashes.

        Raises:
            InputError: An option is not valid, or the methods do not go together.
        """
        usual: dict[str, Any] = {
            "fraction_train": fraction_train,
            "fraction_evaluate": fraction_evaluate,
            "min_train_nodes": min_train_nodes,
            "min_evaluate_nodes": min_evaluate_nodes,
            "min_available_nodes": min_available_nodes,
            "weighted_by_key": weighted_by_key,
            "arrayrecord_key": arrayrecord_key,
            "configrecord_key": configrecord_key,
            "train_metrics_aggr_fn": train_metrics_aggr_fn,
            "evaluate_metrics_aggr_fn": evaluate_metrics_aggr_fn,
        }
        given = {name: value for name, value in usual.items() if value is not None}
        part = make_part(self.method, {k.replace("_", "-"): v for k, v in options.items()})
        if not isinstance(strategy, ComposedStrategy):
            strategy = ComposedStrategy([], Arguments.of(strategy), trainer=strategy)
        super().__init__(
            [*map(_twin, strategy.parts), part],
            replace(strategy.arguments, **given),
            model=strategy.model if model is None else model,
            mixture=strategy.mixture,
            seed=strategy.seed if seed is None else seed,
            trainer=strategy.trainer and with_arguments(strategy.trainer, given),
        )


def _twin(part: Part) -> Part:
    """A Strategy seeds its parts and moves their state, so two Strategies cannot share one."""
    twin = type(part)(part.options)
    twin.state = deepcopy(part.state)
    return twin


class FedAvg(_Method):
    """The mean of the clients' models, weighted by their examples. Works with any ClientApp."""

    method = "fedavg"


class CCVR(_Method):
    """Trains with `strategy`, Flower's own included, then calibrates the head."""

    method = "ccvr"


class LDA(_Method):
    """Trains with `strategy`, if there are rounds, then fits the head in closed form."""

    method = "lda"


class FedLoGe(_Method):
    """Trains against a frozen sparse classifier, then realigns a global and personal heads."""

    method = "fedloge"


class FedFD(_Method):
    """Clients train sub-models, whose features the server distils into the global model.

    On the Grid that `connect` returns, the experiment gives the widths and `[distill]`.
    """

    method = "fedfd"

    def __init__(
        self,
        strategy: Strategy | None = None,
        *,
        model: Factory | Sequence[Factory] | None = None,
        proxy: Iterable[Any] | None = None,
        distill: Mapping[str, Any] | None = None,
        sub_models: str = "heterofl",
        **options: Any,
    ) -> None:
        """Add FedFD to a Strategy.

        Args:
            strategy: The one to build on.
            model: For your own ClientApp: a list with a class or a function for each model that
                its nodes have. One that has the layers of another, with fewer channels, is trained
                as a slice of it. The result's `models` then holds each one's `state_dict`.
            proxy: With `model`: the server's unlabelled inputs, as batches or as one tensor.
            distill: With `model`: keys of `[distill]`, such as {"lr": 0.1}.
            sub_models: With "fedrolex", an experiment's slices move on in each round.
            **options: As for the other Strategies.

        Raises:
            InputError: An option is not valid, or the methods do not go together.
        """
        if sub_models not in ("heterofl", "fedrolex"):
            raise InputError(f"sub_models = {sub_models!r}: it must be 'heterofl' or 'fedrolex'.")
        super().__init__(strategy, **options)
        model = self.model if model is None else model
        if model is None and proxy is None and distill is None:
            self.add(make_part(sub_models, {}))
            return
        if sub_models != "heterofl":
            raise InputError(
                "'fedrolex' must know which entries form a channel, so it cannot roll the slices "
                "of your own models. Leave out sub_models."
            )
        self.mixture = Mixture.of(model, proxy, distill or {})
        self.add(OwnWidths())


class FedPW(_Method):
    """Fair aggregation. Works with any ClientApp that reports `train_loss` and `num-examples`."""

    method = "fedpw"
