"""What `[evaluate]` needs of a federation, and `evaluate.select`: the round that is released."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedmeadow.common.arrays import nest, unnest
from fedmeadow.common.errors import InputError
from fedmeadow.common.tasks.statistics.assessment import estimate
from fedmeadow.common.tasks.statistics.estimates import KEYS
from fedmeadow.common.tasks.statistics.fitting import VALIDATION
from fedmeadow.common.text import some
from fedmeadow.server.store.checkpoint import Best
from fedmeadow.strategies.contract.composition import has_global_head
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.positive_class import evident_positive
from fedmeadow.strategies.contract.several_labels import check_takes_several_labels
from fedmeadow.strategies.release.score_queries import Panel
from fedmeadow.strategies.rounds.engine import Engine, RoundResult
from fedmeadow.strategies.rounds.exchange import MissingAnswersError
from fedmeadow.strategies.rounds.state import ServerState


def check_evaluation(federation: FederationInfo, parts: Sequence[Part]) -> None:
    """Before round 1, so that no training is lost to it."""
    spec = federation.spec
    if spec.multi_label:
        check_takes_several_labels(parts, federation.experiment)
    asked = federation.experiment.evaluate
    positive = federation.decision.positive
    validated = federation.class_counts(VALIDATION)
    wishes = {
        "calibrate": asked.calibrate,
        "sensitivity": asked.sensitivity,
        "select": asked.selects,
    }
    for key in (key for key, wanted in wishes.items() if wanted):
        if np.count_nonzero(validated) < 2:
            raise InputError(
                f"evaluate.{key} needs validation examples of two classes or more. Hold some out, "
                "as with data.validation = 0.15."
            )
        if not has_global_head(parts, finished=key != "select"):
            raise InputError(f"evaluate.{key} needs a global model, and this method trains none.")
    rounds = federation.experiment.rounds
    if asked.selects and rounds > 1 and asked.last == 1 and not 0 < asked.every < rounds:
        raise InputError(
            f"evaluate.select has no choice, since evaluate.every = {asked.every} scores only the "
            "last round. Set evaluate.every = 1."
        )
    is_settled = asked.positive or spec.multi_label or evident_positive(spec.classes) is not None
    # Before format 3 the rarer of two classes was meant, and such runs still resume.
    is_settled = is_settled or (federation.experiment.format < 3 and positive is not None)
    if asked.sensitivity and not is_settled:
        raise InputError(
            "evaluate.sensitivity is that of one class, and the names do not show which. Name it "
            f"in evaluate.positive: one of {some(spec.classes, 10)}."
        )
    for cell in range(1, len(spec.cells), 2) if positive is None else [positive]:
        if asked.sensitivity and not validated[cell]:
            raise InputError(
                f"evaluate.sensitivity needs validation examples of {spec.cells[cell]}, and there "
                "are none. Raise data.validation."
            )
    for part in parts if asked.selects else ():
        if part.keeps_state and part.personalises:
            raise InputError(
                f"evaluate.select cannot go back to an earlier round of '{part.name}', whose "
                "clients keep only their latest models."
            )
    if federation.real and federation.experiment.partition.leave_out:
        raise InputError("partition.leave-out is for simulation. A real site stays out by itself.")


@dataclass(frozen=True)
class Selection:
    key: str
    best: Best | None

    def after(
        self, engine: Engine, state: ServerState, result: RoundResult
    ) -> tuple[Self, float | None]:
        """With this round as a candidate, and its score. Of equals, the earlier round stays."""
        score = self._score(engine, state, result)
        if score is None or (self.best and score <= self.best.score):
            return self, score
        methods = {k: a for n, own in state.methods.items() for k, a in nest(f"{n}/", own).items()}
        return replace(self, best=Best(state.round, score, state.model, methods)), score

    def chosen(self, last: ServerState, parts: Sequence[Part]) -> ServerState:
        """The clients' state and the instruments' records are those of the whole run."""
        if self.best is None:
            return last
        earlier = (part.name for part in parts if not part.measures_only)
        methods = {name: unnest(f"{name}/", self.best.methods) for name in earlier}
        return replace(last, model=self.best.model, methods={**last.methods, **methods})

    def _score(self, engine: Engine, state: ServerState, result: RoundResult) -> float | None:
        """None unless it covers everyone, since it must compare with the other rounds'."""
        evaluation = result.evaluation
        federation = engine.context.federation
        if evaluation is None or evaluation.missing or federation is None:
            return None
        if self.key in ("accuracy", "balanced_accuracy"):
            return evaluation.accuracies().get(f"validation_{self.key}")
        variant = engine.context.variants[0]
        panel = Panel(
            engine.queries(state), result.scored, variant, federation.decision, evaluation
        )
        try:
            found = estimate(panel.ask, [VALIDATION], panel.classes, federation.decision)
        except MissingAnswersError:
            return None
        score = float(found[VALIDATION].values[-1, KEYS.index(self.key)])
        return None if np.isnan(score) else score
