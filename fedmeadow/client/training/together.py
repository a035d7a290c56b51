"""Brings several clients to the training loop at once, though each is inside its methods' hooks."""

import sys
from collections.abc import Callable, Sequence

from fedmeadow.common.inputs.examples import Examples
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.training.batched import Trainee, train_in_batches
from fedmeadow.common.training.loop import Trainer, train
from fedmeadow.common.training.plan import Plan, Trained

_FRAMES = 100  # of one client, from its message through its methods


def train_together(clients: Sequence[Callable[[Trainer], None]]) -> None:
    """Each client's call of the loop starts the next client. The innermost one trains them all."""
    waiting: list[Trainee] = []

    def start(place: int) -> None:
        if place == len(clients):
            return train_in_batches(waiting)
        joined = False

        def trainer(model: Classifier, examples: Examples, plan: Plan) -> Trained:
            nonlocal joined
            if joined:  # a method that trains twice
                return train(model, examples, plan)
            joined = True
            own = Trainee(model, examples, plan)
            waiting.append(own)
            start(place + 1)
            return own.result()

        clients[place](trainer)
        return None if joined else start(place + 1)

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _FRAMES * len(clients))
    try:
        start(0)
    finally:
        sys.setrecursionlimit(limit)
