"""Brings several clients to the training loop at once, though each is inside its methods' hooks."""

import sys
from collections.abc import Callable, Sequence

from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.training.fast.batched import Trainee, train_in_batches
from fedmeadow.common.training.loop import Trainer, train
from fedmeadow.common.training.plan import Plan, Trained

_FRAMES = 100  # of one client, from its message through its methods


def train_together(clients: Sequence[Callable[[Trainer], None]]) -> None:
    """Train the clients as one batch, by nesting their calls of the training loop.

    Each client's call starts the next client, and the innermost call trains them all.
    """
    waiting: list[Trainee] = []

    def start(place: int) -> None:
        if place == len(clients):
            train_in_batches(waiting)
            return
        joined = False

        def trainer(model: Classifier, examples: Examples, plan: Plan) -> Trained:
            nonlocal joined
            if joined:  # a method that trains twice
                return train(model, examples, plan)
            joined = True
            trainee = Trainee(model, examples, plan)
            waiting.append(trainee)
            start(place + 1)
            return trainee.trained or train(model, examples, plan)

        clients[place](trainer)
        if not joined:
            start(place + 1)

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _FRAMES * len(clients))
    try:
        start(0)
    finally:
        sys.setrecursionlimit(limit)
