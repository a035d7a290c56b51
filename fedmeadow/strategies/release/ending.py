"""The one ending: finish every model, score it, measure it, and hand it out."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.outputs import NOT_FINITE, gives_finite_outputs
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.tasks.decision import LIKELIEST, Decision
from fedmeadow.common.tasks.scoring import Assessment
from fedmeadow.common.text import some
from fedmeadow.strategies.contract.composition import has_global_head
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.roles import Instrument, OffersAlternatives
from fedmeadow.strategies.contract.views import Outcome
from fedmeadow.strategies.release.calibration import Calibrator
from fedmeadow.strategies.release.delivery import (
    Delivery,
    ReleasedModel,
    deliver,
    describe_undelivered,
)
from fedmeadow.strategies.release.score_queries import Panel
from fedmeadow.strategies.release.true_rates import decision_for
from fedmeadow.strategies.rounds.coverage import (
    GO_ON,
    never_predicted,
    require_classes,
    uncounted,
    unscored_clients,
)
from fedmeadow.strategies.rounds.engine import Engine
from fedmeadow.strategies.rounds.evaluation import Evaluation, score_model
from fedmeadow.strategies.rounds.exchange import Attendance, NamedGrid
from fedmeadow.strategies.rounds.state import ServerState

OnStage = Callable[[str, Evaluation], None]


@dataclass(frozen=True)
class Ending:
    """All of its evaluations cover the same clients."""

    models: list[ReleasedModel]  # the first is the run's own
    alternatives: dict[str, Evaluation]
    unscored: list[str]  # the clients that the first model's scores leave out
    findings: dict[str, dict[str, Any]]  # of the parts that measure, by name
    delivery: Delivery
    census: dict[str, Array]  # each of our clients' training examples of each class
    assessments: dict[str, Assessment]  # of the first model, by split


def end_run(
    engine: Engine,
    state: ServerState,
    scored: Evaluation | None,
    *,
    release: bool = True,
    assess: bool = False,
    on_stage: OnStage = lambda _name, _evaluation: None,
) -> Ending:
    """`scored` is the last round's evaluation, if it had one.

    Without `release`, only the first variant is finished, and the clients get nothing. With
    `assess`, that variant also gets the scores that take more than a confusion matrix.
    """
    context = engine.context
    federation = engine.context.federation
    if isinstance(context.grid, NamedGrid):
        context.grid.await_absent()  # the finishes and the final scores are worth a second wait
    state.lend_to(context.parts)
    finisher = _Finisher(engine, state)
    queries = finisher.queries
    (main, *others) = context.variants
    for caveat in uncounted(federation) if federation else ():
        engine.caveat(caveat)

    models = [finisher.finish(main, scored, on_stage)]
    models += [finisher.finish(variant, None, None) for variant in others if release]
    alternatives = dict(finisher.alternatives(main)) if release else {}
    evaluations = [*alternatives.values(), *(e for one in models for e in one.stages.values())]
    if context.privacy.secure:  # the last scores stand, and earlier ones of other clients go
        evaluations = [models[0].evaluation]
    missing = {name: why for one in evaluations for name, why in one.missing.items()}
    assessments: dict[str, Assessment] = {}
    if assess:
        models[0], assessments, lost = finisher.assess(models[0], missing)
        missing |= lost
    stages = models[0].stages.items()
    gone = some(k for k, one in stages if one.summed and not one.without(missing).summed)
    if gone:
        engine.note(f"These stages were scored on other clients, and are not shown: {gone}.")
    models = [replace(one, stages=_without(one.stages, missing)) for one in models]

    unscored: list[str] = []
    has_global = has_global_head(context.parts, finished=True)
    if federation and has_global:
        tested = models[0].evaluation.attendance.held
        unscored, caveats = unscored_clients(federation, main, missing, tested)
        for caveat in [*caveats, *never_predicted(federation, models[0].model)]:
            engine.caveat(caveat)
    findings = finisher.measure(models[0]) if release else {}
    delivery = deliver(queries, models) if release else Delivery()
    if delivery.missed:
        if not has_global:  # then the release gives the only scores that there are
            served = Attendance(used=list(delivery.reported), failures=delivery.missed)
            require_classes(federation, "the release", served, "train")
        engine.caveat(describe_undelivered(delivery.missed))
        if context.privacy.pools_counts:  # a late delivery has no sum to join
            engine.caveat(f"The personal scores leave out {some(delivery.missed)}.")
    census = queries.census if federation else {}
    alternatives = _without(alternatives, missing)
    return Ending(models, alternatives, unscored, findings, delivery, census, assessments)


def _without(named: dict[str, Evaluation], clients: dict[str, str]) -> dict[str, Evaluation]:
    return {name: one.without(clients) for name, one in named.items()}


class _Finisher:
    def __init__(self, engine: Engine, state: ServerState) -> None:
        self._engine = engine
        self._state = state
        self._context = engine.context
        self.queries = engine.queries(state)
        self._scorable = has_global_head(engine.context.parts, finished=False)

    def finish(
        self, variant: ModelSpec | None, scored: Evaluation | None, on_stage: OnStage | None
    ) -> ReleasedModel:
        model = trained = self._engine.extract(self._state.model, variant, self.queries)
        if not self._is_finite(trained, variant):
            raise RunError(
                "Training diverged: the outputs of the global model are not finite, so it is not "
                "released. Start a new run with a lower learning rate at the clients or the server."
            )
        latest = scored or Evaluation(self._context.federation)
        if (
            self._scorable
            and self._context.federation
            and (scored is None or scored.missing or scored.sealed)
        ):
            latest = self._evaluate(trained, variant)
        stages = {"trained": latest}
        balancers = [part for part in self._context.parts if part.declares.balances]
        for part, finished in self._finishes(trained, variant):
            if finished is not model:
                model = finished
                latest = self._evaluate(finished, variant)
            elif part.declares.fits_head and part in balancers:
                balancers.remove(part)  # the head is as it was
            stages[part.name] = latest
            if on_stage:
                on_stage(part.name, latest)
        federation = self._context.federation
        if federation is None:
            return ReleasedModel(variant, model, trained, stages)
        decision = decision_for(federation, balancers, self._engine.caveat)
        one = ReleasedModel(variant, model, trained, stages, decision)
        asked = federation.experiment.evaluate
        if asked.calibrate:
            model, temperature = self._calibrator(one).calibrated()
            one = self._stage(
                "calibration", replace(one, model=model, temperature=temperature), on_stage
            )
        if asked.sensitivity:
            decision = self._calibrator(one).decision(asked.sensitivity)
            one = self._stage("threshold", replace(one, decision=decision), on_stage)
        return one

    def assess(
        self, one: ReleasedModel, missing: Collection[str]
    ) -> tuple[ReleasedModel, dict[str, Assessment], dict[str, str]]:
        """It, its scores by split, and the clients that were lost on the way."""

        def work(panel: Panel) -> tuple[Evaluation, dict[str, Assessment]]:
            scoring = panel.federation.task.scoring
            return panel.scored, scoring.assess(panel.ask, panel.splits, one.decision)

        panel = self._panel(one, one.evaluation.without(missing))
        (scored, assessments), lost = panel.consult("the final score", "test", work)
        if scored.summed:  # it was taken anew, if any were lost
            one = replace(one, stages=one.stages | {next(reversed(one.stages)): scored})
        return one, assessments, lost

    def alternatives(self, variant: ModelSpec | None) -> Iterator[tuple[str, Evaluation]]:
        for part in self._context.parts if self._scorable else ():
            if not isinstance(part, OffersAlternatives):
                continue
            for name, other in part.alternatives(self._state.model).items():
                model = self._engine.extract(other, variant, self.queries)
                yield name, self._evaluate(model, variant)

    def measure(self, one: ReleasedModel) -> dict[str, dict[str, Any]]:
        extract = partial(self._engine.extract, variant=one.variant, queries=self.queries)
        outcome = Outcome(one.trained, one.model, extract, self.queries.census)
        return {
            part.name: part.measure(outcome, self.queries.clients_of(part, one.variant))
            for part in self._context.parts
            if isinstance(part, Instrument)
        }

    def _panel(self, one: ReleasedModel, scored: Evaluation) -> Panel:
        return Panel(self.queries, one.model, one.variant, one.decision, scored)

    def _calibrator(self, one: ReleasedModel) -> Calibrator:
        return Calibrator(self._panel(one, one.evaluation), self._engine.caveat)

    def _stage(self, name: str, one: ReleasedModel, on_stage: OnStage | None) -> ReleasedModel:
        evaluation = self._evaluate(one.model, one.variant, one.decision)
        if on_stage:
            on_stage(name, evaluation)
        return replace(one, stages=one.stages | {name: evaluation})

    def _finishes(self, model: Arrays, variant: ModelSpec | None) -> Iterator[tuple[Part, Arrays]]:
        """Yield each finish and the model after it. Those that belong to training go first."""
        for part in sorted(self._context.parts, key=lambda part: part.declares.finish_only):
            try:
                finished = part.finish(model, self.queries.clients_of(part, variant))
                if finished is None:
                    continue
                if finished is not model and not self._is_finite(finished, variant):
                    raise FloatingPointError("its model's outputs are not finite")
            except (ArithmeticError, np.linalg.LinAlgError, LinAlgError) as error:
                raise RunError(
                    f"The finish of '{part.name}' failed: {str(error).rstrip('.')}. A run's rounds "
                    "are saved, and it can be resumed with other settings for its finish, or "
                    "with another finish."
                ) from error
            if finished is model and part.declares.fits_head:
                self._engine.caveat(f"'{part.name}' could not fit a head, so it is as it was.")
            model = finished
            yield part, model

    def _evaluate(
        self, model: Arrays, variant: ModelSpec | None, decision: Decision = LIKELIEST
    ) -> Evaluation:
        """A final score. Unlike a round's, it fails the run if too much is missing from it."""
        context = self._context
        federation = self._context.federation
        number = self._state.round + 1
        if federation and (federation.experiment.evaluate.sealed or decision.has_threshold):
            evaluation = score_model(context, number, model, variant, final=decision)
        else:  # through the user's own Strategy, if there is one
            evaluation = self._engine.evaluate(number, model, variant)
        attendance = evaluation.attendance
        if not (federation and attendance.asked):
            return evaluation
        broken = some(sorted(k for k, why in attendance.failures.items() if why == NOT_FINITE))
        if broken and not federation.experiment.faults.allow_missing:
            raise RunError(
                f"The model's outputs are not finite on the data of {broken}, so it is not "
                f"released. {GO_ON.format(broken)}"
            )
        attendance.require("the final evaluation", self._context.quorum)
        require_classes(federation, "the final score", attendance, "test")
        return evaluation

    def _is_finite(self, model: Arrays, variant: ModelSpec | None) -> bool:
        federation = self._context.federation
        return federation is None or gives_finite_outputs(variant or federation.spec, model)
