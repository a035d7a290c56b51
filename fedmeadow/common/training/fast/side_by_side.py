"""Several clients' recorded steps at once, each in its lane. None changes another's result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from fedmeadow.common.device import seeded
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.training.fast.cuda_graphs import Recording
from fedmeadow.common.training.plan import Plan, Trained


@dataclass(eq=False)
class Trainee:
    """One client's call of the training loop. Each has a model, and so a recording, of its own."""

    recording: Recording
    examples: Examples
    plan: Plan
    outcome: Trained | Exception | None = None

    def result(self) -> Trained:
        """Return what its training reported, or raise the error that ended it."""
        if isinstance(self.outcome, Exception):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome


def train_side_by_side(trainees: Sequence[Trainee]) -> None:
    """Give each trainee its outcome. They take turns at the host, which waits for none of them."""
    if not trainees:
        return
    running = {each: each.recording.train(each.examples, each.plan) for each in trainees}
    with ExitStack() as stack:
        # A model that draws on the CPU fails the check, which it takes alone, under this seed.
        stack.enter_context(seeded(trainees[0].plan.seed))
        for trainee in trainees:
            stack.enter_context(trainee.recording.lane.branched())
        while running:
            for trainee, steps in list(running.items()):
                try:
                    with trainee.recording.lane.entered():
                        next(steps)
                except StopIteration as end:
                    trainee.outcome = end.value
                except Exception as error:  # it costs no other client its training
                    trainee.outcome = error
                if trainee.outcome is not None:
                    del running[trainee]
