"""The end of a run: finish every model, score it, save it and hand it out."""

from dataclasses import dataclass
from typing import Any

from fedmeadow.common.arrays import Arrays, is_parameter
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.model_file import NO_GLOBAL_HEAD, save_model
from fedmeadow.common.models.outputs import NOT_FINITE
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.common.text import list_failures, some
from fedmeadow.server.caveats import never_predicted, untrained_tests
from fedmeadow.server.details import gather_details
from fedmeadow.server.events import Report
from fedmeadow.server.scores import client_scores, domain_scores, global_scores
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.server.undelivered import Undelivered
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import has_global_head
from fedmeadow.strategies.rounds.coverage import GO_ON, lost_classes, require_classes
from fedmeadow.strategies.rounds.engine import Loop, ReleasedModel, describe_undelivered
from fedmeadow.strategies.rounds.evaluation import Evaluation
from fedmeadow.strategies.rounds.exchange import Attendance

Stages = dict[str, Evaluation]  # as trained, and after each finish


@dataclass(frozen=True)
class Ending:
    loop: Loop
    federation: FederationInfo
    roster: Roster
    folder: RunFolder
    report: Report

    def release(
        self, model: Arrays, scored: Evaluation | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scores for summary.json, and details.json. `scored` is the last round's."""
        loop, roster, main = self.loop, self.roster, self.loop.variants[0]
        parts = loop.strategy.parts
        scorable, has_global = (has_global_head(parts, finished) for finished in (False, True))
        loop.await_absent()
        if roster.counts.keys() < roster.samples.keys():
            away = some(sorted(roster.samples.keys() - roster.counts.keys()))
            loop.caveat(f"The counts of classes leave out {away}, absent when the run resumed.")
        results = [
            self._finish(model, spec, scored if spec is main else None) for spec in loop.variants
        ]
        alternatives = {
            name: self._evaluate(loop.serve(other, main), main)
            for part in parts
            for name, other in part.alternatives(model).items()
            if scorable
        }
        # Scores that stand side by side must cover the same clients.
        evaluations = [*alternatives.values(), *(e for _, own in results for e in own.values())]
        missing = {name: why for one in evaluations for name, why in one.missing.items()}
        results = [(one, {k: e.without(missing) for k, e in own.items()}) for one, own in results]
        released, stages = results[0]
        *_, last = stages.values()
        unscored = self._name_unscored(released.spec, missing) if has_global else []
        for caveat in never_predicted(self.federation, released.model, loop.queries.class_counts):
            loop.caveat(caveat)
        findings = loop.measure(released)
        delivery = loop.release([finished for finished, _ in results])
        if not has_global:
            loop.note(NO_GLOBAL_HEAD)
            self._require_personal_scores(delivery.missed)
        if untested := sorted(name for name, scores in delivery.reported.items() if not scores):
            loop.note(f"Not scored, for lack of test examples of their classes: {some(untested)}.")
        # Only now, so that a run that fails leaves no model that looks released.
        models = [self._save(*one, has_global) for one in results[: None if has_global else 1]]
        self.folder.undelivered.unlink(missing_ok=True)
        if delivery.missed:
            loop.caveat(describe_undelivered(delivery.missed))
            Undelivered([one for one, _ in results], delivery.reported).save(
                self.folder.undelivered
            )
        classes = roster.model.classes
        scores = (
            global_scores(stages, classes, loop.queries.class_counts)
            | client_scores(roster, delivery.reported, has_global)
            | domain_scores(roster, last, delivery.reported, has_global)
            | {
                "alternatives": {
                    k: e.without(missing).test.accuracy for k, e in alternatives.items()
                }
            }
            | {"models": models, "findings": findings}
            | {"unscored": unscored, "undelivered": delivery.missed}
        )
        return scores, gather_details(stages, len(classes), roster.samples, loop.queries.census)

    def _finish(
        self, model: Arrays, spec: ModelSpec | None, scored: Evaluation | None
    ) -> tuple[ReleasedModel, Stages]:
        loop, latest = self.loop, Evaluation()
        arrays = trained = loop.serve(model, spec)
        loop.require_finite(trained, spec)
        if has_global_head(loop.strategy.parts, finished=False):
            latest = scored if scored and not scored.missing else self._evaluate(trained, spec)
        stages = {"trained": latest}
        for name, finished in loop.finishes(trained, spec):
            if finished is not arrays:
                arrays, latest = finished, self._evaluate(finished, spec)
            stages[name] = latest
            if spec is loop.variants[0]:
                event = {"event": "stage", "name": name, "accuracy": latest.test.accuracy}
                self.report(
                    event | ({"unscored": sorted(latest.missing)} if latest.missing else {})
                )
        return ReleasedModel(spec, arrays, trained), stages

    def _evaluate(self, arrays: Arrays, spec: ModelSpec | None) -> Evaluation:
        strategy, faults = self.loop.strategy, self.federation.experiment.faults
        self.loop.evaluate(self.federation.experiment.rounds, wire.to_record(arrays), spec)
        attendance = strategy.attendance
        broken = some(
            sorted(name for name, why in attendance.failures.items() if why == NOT_FINITE)
        )
        if broken and not faults.allow_missing:
            raise RunError(
                f"The model's outputs are not finite on the data of {broken}, so it is not "
                f"released. {GO_ON.format(broken)}"
            )
        attendance.require("the final evaluation", faults.quorum)
        require_classes(self.federation, "the final score", attendance, "test")
        return strategy.evaluation

    def _require_personal_scores(self, missed: dict[str, str]) -> None:
        """Without a global model, the release gives the only scores that there are."""
        served = [name for name in self.federation.limits if name not in missed]
        require_classes(self.federation, "the release", Attendance({}, served, missed), "train")

    def _name_unscored(self, spec: ModelSpec | None, missing: dict[str, str]) -> list[str]:
        federation, unable = self.federation, "it does not run a model so wide"
        reasons = {
            name: unable
            for name in federation.limits
            if spec and not federation.can_run(name, spec)
        }
        reasons |= untrained_tests(self.roster) | missing
        if reasons:
            scored = federation.limits.keys() - reasons.keys()
            lost = some(lost_classes(federation, scored, reasons, "test"), 10)
            self.loop.caveat(
                f"The scores cover {len(scored)} of {len(scored) + len(reasons)} clients, and "
                f"leave out {list_failures(reasons)}."
                + (f" The classes {lost} are not tested." if lost else "")
            )
        return sorted(reasons)

    def _save(self, finished: ReleasedModel, stages: Stages, has_global: bool) -> dict[str, Any]:
        folder, spec, model = self.folder, finished.spec or self.roster.model, finished.model
        file = folder.model if finished.spec is self.loop.variants[0] else folder.variant(spec)
        save_model(file, spec, model, head_trained=has_global)
        *_, last = stages.values()
        return {
            "architecture": spec.architecture,
            "width": spec.width,
            "parameters": sum(a.size for name, a in model.items() if is_parameter(name, a)),
            "accuracy": last.test.accuracy,
            "validation_accuracy": last.validation.accuracy,
            "unscored": sorted(self.federation.limits.keys() - last.by_client.keys())
            if has_global
            else [],
            "file": file.relative_to(folder.path).as_posix(),
        }
