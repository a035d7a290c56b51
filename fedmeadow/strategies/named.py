"""The methods as Flower Strategies, by their papers' names."""

from copy import deepcopy
from typing import Any

from flwr.serverapp.strategy import Strategy

from fedmeadow.common.errors import InputError
from fedmeadow.strategies.composed import ComposedStrategy
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.registry import make_part


class _Method(ComposedStrategy):
    method: str

    def __init__(
        self,
        strategy: Strategy | None = None,
        *,
        fraction_train: float | None = None,
        fraction_evaluate: float | None = None,
        min_available_nodes: int | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        """Add this method to a Strategy.

        Args:
            strategy: One of ours, or any other if this method acts only after training. By default
                it is FedAvg. If it is ours, the next four arguments default to its own.
            fraction_train: The share of the clients that train in each round, by default 1.
            fraction_evaluate: The share that scores each round's model, by default 1.
            min_available_nodes: How many nodes of your own ClientApp are waited for, by default 2.
            seed: It draws the clients and seeds the methods. By default it is 0.
            **options: The keys of the method's table, with underscores for dashes.

        Raises:
            InputError: An option is not valid, or the methods do not go together.
        """
        part = make_part(self.method, {k.replace("_", "-"): v for k, v in options.items()})
        inner = strategy if isinstance(strategy, ComposedStrategy) else ComposedStrategy([])
        if fraction_evaluate is None:
            fraction_evaluate = inner.fraction_evaluate
        super().__init__(
            [*map(_twin, inner.parts), part],
            fraction_train=inner.fraction_train if fraction_train is None else fraction_train,
            fraction_evaluate=fraction_evaluate,
            min_available_nodes=min_available_nodes or inner.min_available_nodes,
            seed=inner.seed if seed is None else seed,
            trainer=inner.trainer if inner is strategy else strategy,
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


class FedLoGe(_Method):
    """Trains against a frozen sparse classifier, then realigns a global and personal heads."""

    method = "fedloge"


class FedFD(_Method):
    """Clients train sub-models, whose features the server distils into the global model.

    The experiment gives the widths and `[distill]`. `sub_models` may also be "fedrolex".
    """

    method = "fedfd"

    def __init__(
        self, strategy: Strategy | None = None, *, sub_models: str = "heterofl", **options: Any
    ) -> None:
        if sub_models not in ("heterofl", "fedrolex"):
            raise InputError(f"sub_models = {sub_models!r}: it must be 'heterofl' or 'fedrolex'.")
        super().__init__(strategy, **options)
        self.add(make_part(sub_models, {}))


class FedPW(_Method):
    """Fair aggregation. Works with any ClientApp that reports `train_loss` and `num-examples`."""

    method = "fedpw"
