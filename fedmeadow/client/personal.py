"""What a client does with the released model: score it, make its own, and score that."""

from collections.abc import Mapping

from fedmeadow.client.scoring import predict
from fedmeadow.client.state import own_files
from fedmeadow.client.worker import ClientData
from fedmeadow.common.models.model_file import save_model
from fedmeadow.common.models.outputs import probe, require_finite
from fedmeadow.common.models.weights_file import MODEL_FILE, PERSONAL_FILE
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Local, Release


def receive_release(
    client: ClientData, local: Local, views: Mapping[Part, Local], release: Release
) -> dict[str, float]:
    """Every method's personal score gets the same mask, so the scores compare."""
    model, mix, scorer = local.model, client.mix(), client.worker.scorer(client.name)
    scores: dict[str, float] = {}
    if release.has_global_head and (scored := scorer.score(model, mix)):
        scores["accuracy"], scores["loss"] = scored

    personalisers = [(part, view) for part, view in views.items() if part.personalises]
    for part, view in sorted(personalisers, key=lambda pair: pair[0].finish_only):
        part.personalise(view, release)
    held = local.class_counts() > 0
    # If a finish has masked all of this client's classes, a second mask would leave none.
    if client.worker.experiment.personal.mask and (
        model.offset is None or model.offset[held].isfinite().any()
    ):
        model.mask(held)

    if scored := scorer.score(model, mix):
        scores["personal_accuracy"], scores["personal_loss"] = scored
        if not client.worker.scores_on_own_tests and (on_all := scorer.score(model, scorer.cells)):
            scores["personal_accuracy_on_all"], _ = on_all
        if (accuracy := predict(model, client.examples("validation")).accuracy) is not None:
            scores["personal_validation_accuracy"] = accuracy
    else:
        require_finite(probe(model))

    with own_files(client.folder):  # last, so that a model that cannot be scored is never stored
        if client.worker.real:
            save_model(
                client.folder / MODEL_FILE, model.spec, release.model, release.has_global_head
            )
        if personalisers or client.worker.real:
            save_model(client.folder / PERSONAL_FILE, model.spec, model.arrays())
    return scores
