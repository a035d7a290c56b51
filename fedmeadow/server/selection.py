"""What `[evaluate]` needs of a federation, and `evaluate.select`: the round that is released."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedmeadow.common.arrays import without
from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.tasks.scoring import VALIDATION
from fedmeadow.server.store.checkpoint import Best
from fedmeadow.strategies.channel.participation import MissingAnswersError
from fedmeadow.strategies.contract.composition import has_global_head
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import Instrument
from fedmeadow.strategies.release.score_queries import ScoreQueries
from fedmeadow.strategies.rounds.context import ServerState
from fedmeadow.strategies.rounds.engine import Engine, RoundResult
from fedmeadow.strategies.support import check_task


def check_evaluation(federation: FederationInfo, parts: Sequence[Part]) -> None:
    """Refuse what `[evaluate]` cannot do before round 1, so that no training is lost to it."""
    check_task(parts, federation.experiment, federation.spec.task)
    asked = federation.experiment.evaluate
    task = federation.task
    decision = federation.decision
    # Before format 3 the rarer of two classes was meant, and such runs still resume.
    if federation.experiment.format < 3 and decision.positive is not None:
        asked = asked.changed(positive=task.classes[decision.positive])
    task.check_evaluation(asked, decision, federation.class_counts(VALIDATION))
    selectable = [score.key for score in task.scores if score.selectable]
    if asked.selects and asked.select not in selectable:
        raise InputError(
            f'evaluate.select = "{asked.select}" is no score of data.task = "{task.name}". '
            f"{suggest(asked.select, selectable)}"
        )
    for key in asked.uses_validation:
        if not has_global_head(parts, finished=key != "select"):
            raise InputError(f"evaluate.{key} needs a global model, and this method trains none.")
    rounds = federation.experiment.rounds
    if asked.selects and rounds > 1 and asked.last == 1 and not 0 < asked.every < rounds:
        raise InputError(
            f"evaluate.select has no choice, since evaluate.every = {asked.every} scores only the "
            "last round. Set evaluate.every = 1."
        )
    stateful = [part.name for part in parts if part.keeps_state and part.personalises]
    if asked.selects and stateful:
        raise InputError(
            f"evaluate.select cannot go back to an earlier round of '{stateful[0]}', whose "
            "clients keep only their latest models."
        )
    if asked.personal_every and not federation.experiment.allows_personal_curve(federation.real):
        raise InputError(
            "evaluate.personal-every scores each client's test examples during the rounds, so it "
            "is for simulations without [privacy] and without evaluate.sealed."
        )
    if federation.real and federation.experiment.partition.leave_out:
        raise InputError("partition.leave-out is for simulation. A real site stays out by itself.")


def state_of_best(last: ServerState, best: Best, parts: Sequence[Part]) -> ServerState:
    """Return the best round's state. The clients' and the instruments' are the whole run's."""
    instruments = tuple(f"{part.name}/" for part in parts if isinstance(part, Instrument))
    measured = {name: array for name, array in last.methods.items() if name.startswith(instruments)}
    return replace(last, model=best.model, methods=without(instruments, best.methods) | measured)


@dataclass
class Selection:
    """The best round so far, by one validation score."""

    key: str
    best: Best | None

    def consider(self, engine: Engine, state: ServerState, result: RoundResult) -> float | None:
        """Take this round as a candidate, and return its score. A tie goes to the earlier."""
        score = self._score(engine, state, result)
        if score is not None and (self.best is None or score > self.best.score):
            self.best = Best(state.round, score, state.model, state.methods)
        return score

    def _score(self, engine: Engine, state: ServerState, result: RoundResult) -> float | None:
        """Return the round's score if it covers everyone, as it must to compare with the others."""
        evaluation = result.evaluation
        federation = engine.context.federation
        if evaluation is None or evaluation.missing:
            return None
        if self.key in federation.task.running:
            return evaluation.scores().get(f"validation_{self.key}")
        variant = engine.context.variants[0]
        about = ScoreQueries(
            engine.queries(state), result.scored, variant, federation.decision, evaluation
        )
        try:
            scoring = federation.task.scoring
            return scoring.estimate(about.ask, VALIDATION, federation.decision, self.key)
        except MissingAnswersError:
            return None
