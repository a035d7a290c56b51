"""The one round loop. A run and a Strategy's `start` both drive it."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.contract.composition import has_global_head, in_order
from fedmeadow.strategies.contract.roles import Adviser, policy_of
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.coverage import Coverage
from fedmeadow.strategies.rounds.evaluation import Evaluation, score_model
from fedmeadow.strategies.rounds.exchange import TooFewRepliesError, absent_clients, carry_out
from fedmeadow.strategies.rounds.queries import Queries
from fedmeadow.strategies.rounds.secure_training import secure_round
from fedmeadow.strategies.rounds.state import ServerState
from fedmeadow.strategies.rounds.training import TrainResult, training_round


@dataclass(frozen=True)
class RoundResult:
    training: TrainResult
    scored: Arrays  # the model that was evaluated: the global one, or its widest variant
    evaluation: Evaluation | None
    previous: Evaluation | None  # of the round before, if that was left to this one
    seconds: float


@dataclass(frozen=True)
class Engine:
    """It holds no state of a run. Each method takes a `ServerState`, and returns what it made."""

    context: RoundContext
    note: Callable[[str], None]
    caveat: Callable[[str], None]  # for what changes the model, or the meaning of a score

    def begin(self, model: Arrays) -> ServerState:
        for part in in_order(self.context.parts):
            part.state = {}
            model = part.begin(model)
        return ServerState.of(0, model, self.context.parts, {})

    def advice(self, state: ServerState) -> list[str]:
        parts = self.context.parts
        state.lend_to(parts)
        advisers = [part for part in parts if isinstance(part, Adviser)]
        return [f"{part.name}: {text}" for part in advisers for text in part.advise(state.model)]

    def rounds(
        self, state: ServerState, last: int, due: Callable[[int], bool], defer: bool = False
    ) -> Iterator[tuple[ServerState, RoundResult]]:
        """The rounds that are `due` are evaluated, if there is a global model.

        With `defer`, a model that the next round sends to everyone anyway is evaluated with that
        round's message, which saves an exchange.
        """
        context = self.context
        scorable = has_global_head(context.parts, finished=False)
        defer = defer and context.sampling.fraction_train == 1 and not context.variants[0]
        for number in range(state.round + 1, last + 1):
            previous = scorable and defer and number > 1 and due(number - 1)
            own = scorable and due(number) and not (defer and number < last)
            state, result = self.round(state, evaluate=own, evaluate_previous=previous)
            yield state, result

    def round(
        self, before: ServerState, evaluate: bool = False, evaluate_previous: bool = False
    ) -> tuple[ServerState, RoundResult]:
        start = time.perf_counter()
        state, training = self._train_a_cohort(before, evaluate_previous)
        previous = training.scores_before
        if previous is not None:
            # A site whose training failed sent no scores with it, but can still give them.
            # Not to a second secure sum, which would differ from the first by just those.
            able = previous.missing.keys() - absent_clients(self.context.grid)
            if able and not previous.summed:
                previous = self._score(before)[1]
            else:
                self._name_unscored(before.round, previous.missing)
        scored, evaluation = self._score(state) if evaluate else (state.model, None)
        seconds = time.perf_counter() - start
        return state, RoundResult(training, scored, evaluation, previous, seconds)

    def train(self, state: ServerState, evaluate_first: bool) -> tuple[ServerState, TrainResult]:
        context = self.context
        if context.spending and not context.spending.begin_round(number := state.round + 1):
            self.caveat(
                f"Round {number} left the model as it was. An earlier try had spent that round's "
                "share of the privacy budget, and its result was lost."
            )
            return replace(state, round=number), TrainResult({})
        if context.privacy.secure:
            return secure_round(context, state, evaluate_first)
        steps = training_round(context, state, evaluate_first)
        return carry_out(steps, context.grid, context.timeout)

    def evaluate(self, number: int, model: Arrays, variant: ModelSpec | None) -> Evaluation:
        return score_model(self.context, number, model, variant)

    def queries(self, state: ServerState) -> Queries:
        context = self.context
        coverage = Coverage(context.federation, context.quorum, self.caveat)
        return Queries(context, context.clients(), self.note, coverage, state.accepted)

    def extract(self, model: Arrays, variant: ModelSpec | None, queries: Queries) -> Arrays:
        """One of the context's variants from the global model, ready to predict."""
        policy = policy_of(self.context.parts)
        if not (policy and variant):
            return model
        return policy.extract(model, variant, queries.clients_of(policy, variant))

    def _train_a_cohort(
        self, state: ServerState, evaluate_first: bool
    ) -> tuple[ServerState, TrainResult]:
        """A cohort that falls short because sites went away is drawn again without them."""
        grid = self.context.grid
        gone = absent_clients(grid)
        while True:
            try:
                return self.train(state, evaluate_first)
            except TooFewRepliesError as error:
                sampling = self.context.sampling
                if (
                    sampling.fraction_train == 1
                    or sampling.takes_turns
                    or absent_clients(grid) <= gone
                ):
                    raise
                gone |= absent_clients(grid)
                self.note(f"Round {state.round + 1} was drawn again. {error}")

    def _score(self, state: ServerState) -> tuple[Arrays, Evaluation | None]:
        """The model that was scored, and its scores. Too few replies cost only those."""
        model = state.model
        number = state.round
        try:
            variant = self.context.variants[0]
            if variant:
                queries = self.queries(state)
                coverage = replace(queries.coverage, disclose=self.note, decisive=False)
                model = self.extract(model, variant, replace(queries, coverage=coverage))
            evaluation = self.evaluate(number, model, variant)
            if evaluation.attendance.asked:
                evaluation.attendance.require("its evaluation", self.context.quorum)
        except TooFewRepliesError as error:
            self.note(f"Round {number} is not scored. {error}")
            return model, None
        self._name_unscored(number, evaluation.missing)
        return model, evaluation

    def _name_unscored(self, number: int, missing: Mapping[str, str]) -> None:
        if missing:
            self.note(f"The scores after round {number} leave out {list_failures(missing)}.")
