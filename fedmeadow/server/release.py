"""The end of a run: finish every model, score it, save it and hand it out."""

from typing import Any

from fedmeadow.common import wire
from fedmeadow.common.arrays import Arrays, is_parameter
from fedmeadow.common.handshake import Roster
from fedmeadow.common.models.model_file import NO_GLOBAL_HEAD, save_model
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.text import some
from fedmeadow.server.details import gather_details
from fedmeadow.server.events import Report
from fedmeadow.server.run_folder import RunFolder
from fedmeadow.server.scores import client_scores, domain_scores, global_scores
from fedmeadow.strategies.evaluation import Evaluation
from fedmeadow.strategies.loop import Finished, Loop
from fedmeadow.strategies.part import has_global_head


def release(
    loop: Loop, model: Arrays, number: int, roster: Roster, folder: RunFolder, report: Report
) -> dict[str, Any]:
    """`model` is the global one after round `number`. Returns the scores for the summary."""
    parts, main = loop.strategy.parts, loop.variants[0]
    scorable, has_global = (has_global_head(parts, finished) for finished in (False, True))

    # The last round's evaluation serves again, unless this process did not run that round.
    scored = loop.strategy.evaluation if loop.strategy.evaluation.clients else None

    def evaluate(arrays: Arrays, spec: ModelSpec | None) -> Evaluation:
        loop.evaluate(number, wire.to_record(arrays), spec)
        loop.strategy.attendance.require("the evaluation")
        return loop.strategy.evaluation

    def finish(spec: ModelSpec | None) -> tuple[Finished, dict[str, Evaluation]]:
        arrays = trained = loop.serve(model, spec)
        latest = Evaluation()
        if scorable:
            latest = scored if scored and spec is main else evaluate(trained, spec)
        stages = {"trained": latest}
        for name, finished in loop.finishes(trained, spec):
            if finished is not arrays:
                arrays, latest = finished, evaluate(finished, spec)
            stages[name] = latest
            if spec is main:
                report({"event": "stage", "name": name, "accuracy": latest.test.accuracy})
        return Finished(spec, arrays, trained), stages

    alternatives = {
        name: evaluate(loop.serve(other, main), main).test.accuracy
        for part in parts
        for name, other in part.alternatives(model).items()
        if scorable
    }
    results = [finish(spec) for spec in loop.variants]
    if not has_global:
        loop.note(NO_GLOBAL_HEAD)
    models = []
    for finished, stages in results if has_global else results[:1]:
        spec = finished.spec or roster.model
        file = folder.model if finished.spec is main else folder.variant(spec)
        save_model(file, spec, finished.model, head_trained=has_global)
        models.append(
            _describe(spec, finished.model, stages)
            | {"file": file.relative_to(folder.path).as_posix()}
        )
    findings = loop.measure(results[0][0])
    reported = loop.release([finished for finished, _ in results])
    if unscored := sorted(name for name, scores in reported.items() if not scores):
        loop.note(f"Not scored, for lack of test examples of their classes: {some(unscored)}.")
    _, stages = results[0]
    classes = len(roster.model.classes)
    folder.write_details(gather_details(stages, classes, roster.samples, loop.queries.census))
    return (
        global_scores(stages, roster.model.classes, loop.queries.class_counts)
        | client_scores(roster, reported, has_global)
        | domain_scores(roster, [*stages.values()][-1], reported, has_global)
        | {"alternatives": alternatives, "models": models, "findings": findings}
    )


def _describe(spec: ModelSpec, model: Arrays, stages: dict[str, Evaluation]) -> dict[str, Any]:
    *_, last = stages.values()
    return {
        "architecture": spec.architecture,
        "width": spec.width,
        "parameters": sum(a.size for name, a in model.items() if is_parameter(name, a)),
        "accuracy": last.test.accuracy,
        "validation_accuracy": last.validation.accuracy,
    }
