"""Brings several clients to the training loop at once, though each is inside its methods' hooks."""

import sys
from collections import deque
from collections.abc import Callable, Iterable

from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.training.fast.cuda_graphs import recording_for
from fedmeadow.common.training.fast.side_by_side import Trainee, train_side_by_side
from fedmeadow.common.training.loop import Trainer, train
from fedmeadow.common.training.plan import Plan, Trained

# Serves one client, given the slot of its model and its training loop.
Serve = Callable[[int, Trainer], None]

_FRAMES = 100  # of one client, from its message through its methods


def train_together(clients: Iterable[Serve]) -> None:
    """Serve the clients, as many at once as their device has room for."""
    queue = deque(clients)
    while queue:
        _Group(queue).start_next()


class _Group:
    """Clients that train at once, by nesting their calls of the training loop.

    Each client's call starts the next client, and the innermost call trains them all.
    """

    def __init__(self, queue: deque[Serve]) -> None:
        self._queue = queue
        self._waiting: list[Trainee] = []

    def start_next(self) -> None:
        """Serve the next client in the queue, and with it all that join it."""
        slot = len(self._waiting)
        has_joined = False

        def trainer(model: Classifier, examples: Examples, plan: Plan) -> Trained:
            nonlocal has_joined
            recording = recording_for(model, examples, plan, slot)
            if has_joined or recording is None:  # a method may train twice
                return train(model, examples, plan)
            has_joined = True
            trainee = Trainee(recording, examples, plan)
            self._waiting.append(trainee)
            if self._queue and len(self._waiting) < self._room():
                self._nest()
            # An inner client has trained them all, unless it failed or trained eagerly.
            train_side_by_side([each for each in self._waiting if each.outcome is None])
            return trainee.result()

        self._queue.popleft()(slot, trainer)

    def _room(self) -> int:
        first = self._waiting[0]
        wanted = first.plan.settings.batch_clients
        if wanted == "auto" or not first.recording.room:
            return first.recording.room
        return wanted

    def _nest(self) -> None:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _FRAMES)
        try:
            self.start_next()
        finally:
            sys.setrecursionlimit(limit)
