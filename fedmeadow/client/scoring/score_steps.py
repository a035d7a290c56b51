"""A client's part in the scores, the calibration and the threshold: sums over its examples."""

import numpy as np

from fedmeadow.client.scorer import logits_of
from fedmeadow.client.worker import ClientData
from fedmeadow.common.arrays import Arrays, digest_of, nest, unnest
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.messages import EvaluateRequest
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import Outputs


def answer_step(client: ClientData, model: Classifier, request: EvaluateRequest) -> Arrays:
    """Return the sums that one of the task's questions asks for, by split."""
    worker = client.worker
    clients = worker.federation.clients
    decision = Decision.model_validate_json(request.decision)
    left_out = set(request.left_out)
    everyone = (name for name in clients if name not in left_out)
    names = tuple(everyone) if request.for_all else (client.name,)
    # Several questions follow each other about one model, so its logits are kept.
    digest = digest_of(request.model, request.variant)
    if digest != worker.scored_model:
        worker.scored_model = digest
        worker.scored_logits = {}
    sums: Arrays = {}
    for split in wire.SPLITS:
        given = unnest(f"{split}/", request.payloads)
        if not given:
            continue
        rows = np.concatenate([getattr(clients[name], split) for name in names])
        if (names, split) not in worker.scored_logits:
            examples = worker.load(rows) if request.for_all else client.examples(split)
            worker.scored_logits[names, split] = logits_of(model, examples)
        logits = worker.scored_logits[names, split]
        outputs = Outputs(logits, worker.pool.labels[rows], worker.pool.groups[rows], decision)
        sums |= nest(f"{split}/", model.task.scoring.answer(request.step, given, outputs))
    return sums
