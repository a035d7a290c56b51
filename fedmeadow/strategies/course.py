"""What a Strategy's `start` does before its first round, and after its last."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from flwr.serverapp.strategy import Result

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.strategies.channel.clients import ForeignClients, log_warning
from fedmeadow.strategies.contract.part import NEEDS_OUR_CLIENTS, Part, overrides
from fedmeadow.strategies.contract.roles import TrainsInAnyLoop
from fedmeadow.strategies.release.ending import end_run
from fedmeadow.strategies.rounds.context import ServerState
from fedmeadow.strategies.rounds.engine import Engine, RoundResult
from fedmeadow.strategies.rounds.evaluation import Evaluation

Finished = tuple[Arrays, Evaluation]  # a model after the methods' finishes, and its scores


class UnfinishedError(RunError):
    """A round after the first has failed, or what follows the rounds.

    Attributes:
        result: That of the completed rounds, so that the trained model is not lost.
    """

    def __init__(self, cause: RunError, result: Result) -> None:
        super().__init__(f"{cause} The trained model is in this error's `result.arrays`.")
        self.result = result


def has_client_half(part: Part) -> bool:
    """Say whether a method needs more of a node than an ordinary train handler."""
    return overrides(part, "answer") or isinstance(part, TrainsInAnyLoop)


@dataclass
class Course:
    """The two ends of the rounds of an `engine`, on clients that name arrays as methods do."""

    engine: Engine
    result: Result = field(default_factory=Result)

    def begin(self, model: Arrays) -> ServerState:
        """Return the state of round 0, and log what the methods have to say."""
        context = self.engine.context
        unserved = [part.name for part in context.parts if has_client_half(part)]
        if unserved and isinstance(context.directory, ForeignClients):
            raise InputError(NEEDS_OUR_CLIENTS.format(unserved[0]))
        state = self.engine.begin(model)
        for advice in self.engine.advice(state):
            log_warning(advice)
        return state

    def first_model(self, state: ServerState) -> Arrays:
        """Return the model of round 0, as the user gets it."""
        return state.model

    def rounds(self, state: ServerState, last: int) -> Iterator[tuple[ServerState, RoundResult]]:
        """Yield the state and the result of each round, with its scores."""
        return self.engine.rounds(state, last, due=lambda _number: True)

    def end(self, state: ServerState, scored: Evaluation | None) -> Finished | None:
        """Run the finishes and make the personal models. Return None if there is no finish."""
        personal = any(part.personalises for part in self.engine.context.parts)
        released = end_run(self.engine, state, scored, release=personal).models[0]
        return (released.model, released.evaluation) if len(released.stages) > 1 else None
