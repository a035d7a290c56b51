"""What a client does with the released model: score it, make its own, and score that."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from fedmeadow.client.scorer import judge
from fedmeadow.client.scoring.split_record import write_split_record
from fedmeadow.client.state import own_files
from fedmeadow.client.worker import ClientData
from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.model_file import save_model
from fedmeadow.common.models.outputs import count_inputs, probe, require_finite
from fedmeadow.common.models.weights_file import MODEL_FILE, PERSONAL_FILE
from fedmeadow.common.notices import tell
from fedmeadow.common.protocol.messages import ReleaseReply
from fedmeadow.common.storage import replacing_together, write_text
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import Outputs
from fedmeadow.common.tasks.site_scores import (
    ALONE,
    GLOBAL,
    PERSONAL,
    POOLED,
    read_site_scores,
    write_site_scores,
)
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
    """Score the released model, make the personal one, score that, and store both.

    Every method's personal model gets the same mask, so that the scores compare.
    `alone` is what the model that this client trained alone says of its test examples.
    """
    worker = client.worker
    model = local.model
    test_set = worker.scorer(client.name)
    scorer = test_set.of(model)
    cells = test_set.cells
    mix = cells if worker.scores_on_own_tests else client.mix()
    scoring = model.task.scoring
    basic = model.task.scores[0].key
    is_assessed = worker.scores_on_own_tests or alone  # thousands of dealt clients send no tables
    scores: dict[str, float] = {}
    tests = {ALONE: alone} if alone else {}

    scored = scorer.score(mix, decision) if release.has_global_head else None
    if scored:
        scores[basic], scores["loss"] = scored
    if release.has_global_head and is_assessed:
        tests[GLOBAL] = client.outputs("test", scorer.logits(client.test_places()), decision)

    masks = worker.experiment.personal.masks(is_site=worker.scores_on_own_tests)
    personalised = _personalise(local, views, release, masks)
    scorer = test_set.of(model) if personalised else scorer
    own_rule = decision.for_another_head() if personalised else decision
    scored = scorer.score(mix, own_rule)
    if scored:
        scores[f"personal_{basic}"], scores["personal_loss"] = scored
        on_all = None if worker.scores_on_own_tests else scorer.score(cells, own_rule)
        if on_all:
            scores[f"personal_{basic}_on_all"] = on_all[0]
    else:
        require_finite(probe(model))
    outcomes = judge(model, client.examples("validation"), own_rule)
    validated = scoring.statistic(client.shareable(scoring, outcomes, "validation"))
    validation_score = validated.scores()[basic]
    if scored and validation_score is not None:
        scores[f"personal_validation_{basic}"] = validation_score
    if model.spec.inputs.counted:
        splits = [client.examples(split).inputs for split in ("train", "validation", "test")]
        scores |= count_inputs(model, *splits)
    tested = client.outputs("test", scorer.logits(client.test_places()), own_rule)
    if is_assessed:
        tests[PERSONAL] = tested
    outcomes = model.task.judge(
        torch.from_numpy(tested.logits), torch.from_numpy(tested.labels), own_rule
    )
    statistics = {
        "test": scoring.statistic(client.shareable(scoring, outcomes, "test")),
        "validation": validated,
    }
    arrays = write_site_scores(model.task, statistics, tests)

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
    """Let the methods change the model, and return whether any has made it the client's own."""
    personalisers = [(part, view) for part, view in views.items() if part.personalises]
    for part, view in sorted(personalisers, key=lambda pair: pair[0].declares.finish_only):
        part.personalise(view, release)
    model = local.model
    held = model.task.held_outputs(local.examples.labels) if mask else None
    # If a finish has masked all of this client's classes, a second mask would leave none.
    # A client without examples, which takes part under a budget, has no classes to keep.
    if (
        held is not None
        and held.any()
        and (model.offset is None or model.offset[held].isfinite().any())
    ):
        model.mask(held)
    return bool(personalisers)


def _write_scores(
    file: Path, client: ClientData, model: Classifier, sent: Arrays, decision: Decision
) -> None:
    scores = read_site_scores(model.task, sent, decision)
    del scores[POOLED]
    if GLOBAL in scores:  # under [privacy], nobody else sees these scores
        for caveat in model.task.scoring.caveats({}, [{"name": client.name} | scores[GLOBAL]]):
            tell(caveat)
    text = json.dumps({"format": _SCORES_FORMAT, **scores}, indent=2)
    write_text(file, text + "\n")
