"""What a client does with the released model: score it, make its own, and score that."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmeadow.client.scorer import predict
from fedmeadow.client.scoring.split_record import write_split_record
from fedmeadow.client.state import own_files
from fedmeadow.client.worker import ClientData
from fedmeadow.common.arrays import Array, Arrays, nest
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.model_file import save_model
from fedmeadow.common.models.outputs import probe, require_finite
from fedmeadow.common.models.truncation import TRUNCATED, count_truncated
from fedmeadow.common.models.weights_file import MODEL_FILE, PERSONAL_FILE
from fedmeadow.common.notices import tell
from fedmeadow.common.protocol.messages import ReleaseReply
from fedmeadow.common.storage import replacing_together, write_text
from fedmeadow.common.tasks.metrics import Confusion
from fedmeadow.common.tasks.statistics import site_scores
from fedmeadow.common.tasks.statistics.assessment import assess_here, gain
from fedmeadow.common.tasks.statistics.below_chance import below_chance
from fedmeadow.common.tasks.statistics.counts import Outputs, count
from fedmeadow.common.tasks.statistics.decision import Decision
from fedmeadow.common.tasks.statistics.histograms import even_edges
from fedmeadow.common.tasks.statistics.lead import MULTI_LABEL
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Local, Release

_SCORES_FILE = "test-scores.json"
_SCORES_FORMAT = 1


def receive_release(
    client: ClientData,
    local: Local,
    views: Mapping[Part, Local],
    release: Release,
    decision: Decision,
    alone: Outputs | None,
) -> ReleaseReply:
    """Every method's personal score gets the same mask, so the scores compare.

    `alone` is what the model that this client trained alone says of its test examples.
    """
    worker = client.worker
    model = local.model
    test_set = worker.scorer(client.name)
    scorer = test_set.of(model)
    cells = test_set.cells
    mix = cells if worker.scores_on_own_tests else client.mix()
    scores: dict[str, float] = {}
    tests: dict[str, Outputs] = {}

    def on_own_tests(rule: Decision) -> Outputs:
        return client.outputs("test", scorer.logits(client.test_places()), rule)

    if release.has_global_head and (scored := scorer.score(mix, decision)):
        scores["accuracy"], scores["loss"] = scored
    if release.has_global_head and (worker.scores_on_own_tests or alone):
        tests[site_scores.GLOBAL] = on_own_tests(decision)

    masks = worker.experiment.personal.masks(is_site=worker.scores_on_own_tests)
    personalised = _personalise(local, views, release, masks)
    scorer = test_set.of(model) if personalised else scorer
    own_rule = decision.for_another_head() if personalised else decision
    scored = scorer.score(mix, own_rule)
    if scored:
        scores["personal_accuracy"], scores["personal_loss"] = scored
        on_all = None if worker.scores_on_own_tests else scorer.score(cells, own_rule)
        if on_all:
            scores["personal_accuracy_on_all"], _ = on_all
    else:
        require_finite(probe(model))
    validated = predict(model, client.examples("validation"), own_rule)
    if scored and validated.accuracy is not None:
        scores["personal_validation_accuracy"] = validated.accuracy
    if model.spec.encoder:
        texts = (client.examples(split).inputs for split in ("train", "validation", "test"))
        scores[TRUNCATED] = sum(count_truncated(model, own) for own in texts)
    tested = tests[site_scores.PERSONAL] = on_own_tests(own_rule)

    arrays = {
        f"{site_scores.CONFUSION}test": _cells(tested.labels, tested.answers),
        f"{site_scores.CONFUSION}validation": _cells(validated.labels, validated.predictions),
    }
    if worker.scores_on_own_tests or alone:  # thousands of dealt clients send no tables
        arrays |= _tables(tests, alone)
        arrays |= nest(site_scores.POOLED, count(tested, even_edges(tested.classes)))

    # This comes last, so that a model that cannot be scored is never stored.
    with own_files(client.folder), replacing_together(client.folder) as staged:
        if worker.real:
            shared = release.model, release.has_global_head, decision
            save_model(staged(MODEL_FILE), model.spec, *shared)
        if worker.real or (
            worker.experiment.privacy.hides_clients and (worker.pool.sites or alone)
        ):
            _write_scores(staged(_SCORES_FILE), client, model, arrays, decision)
        if personalised or worker.real:
            save_model(staged(PERSONAL_FILE), model.spec, model.arrays(), True, own_rule)
        if worker.scores_on_own_tests:
            write_split_record(client)
    return ReleaseReply(scores, arrays)


def _personalise(local: Local, views: Mapping[Part, Local], release: Release, mask: bool) -> bool:
    """Whether a method has made the model its own."""
    personalisers = [(part, view) for part, view in views.items() if part.personalises]
    for part, view in sorted(personalisers, key=lambda pair: pair[0].finish_only):
        part.personalise(view, release)
    if local.model.spec.multi_label:  # a mask serves the other classes, and findings do not compete
        return bool(personalisers)
    model = local.model
    held = local.class_counts() > 0
    # If a finish has masked all of this client's classes, a second mask would leave none.
    # A client without examples, which takes part under a budget, has no classes to keep.
    if mask and held.any() and (model.offset is None or model.offset[held].isfinite().any()):
        model.mask(held)
    return bool(personalisers)


def _tables(tests: Mapping[str, Outputs], alone: Outputs | None) -> Arrays:
    arrays: Arrays = {}
    for name, outputs in {**tests, **({site_scores.ALONE: alone} if alone else {})}.items():
        arrays |= nest(f"{name}/", assess_here(outputs).to_arrays())
    if alone:
        arrays |= nest(site_scores.GAIN, {name: gain(own, alone) for name, own in tests.items()})
    return arrays


def _cells(labels: Array, answers: Array) -> Array:
    return np.array(Confusion.of(labels, answers).cells(), np.int64).reshape(-1, 3)


def _write_scores(
    file: Path, client: ClientData, model: Classifier, sent: Arrays, decision: Decision
) -> None:
    scores = site_scores.read_site_scores(sent, model.spec.classes, decision, None)
    del scores["pooled"]
    if site_scores.GLOBAL in scores:  # under [privacy], nobody else sees these scores
        task = {"task": MULTI_LABEL} if decision.multi_label else {}
        for caveat in below_chance(task, [{"name": client.name} | scores[site_scores.GLOBAL]]):
            tell(caveat)
    text = json.dumps({"format": _SCORES_FORMAT, **scores}, indent=2)
    write_text(file, text + "\n")
