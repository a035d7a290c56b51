"""A client's part in the scores, the calibration and the threshold: sums over its examples."""

import numpy as np

from fedmeadow.client.scorer import logits_of
from fedmeadow.client.worker import ClientData
from fedmeadow.common.arrays import Arrays, digest_of, nest, unnest
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.messages import EvaluateRequest
from fedmeadow.common.tasks.statistics.counts import Outputs
from fedmeadow.common.tasks.statistics.decision import Decision
from fedmeadow.common.tasks.statistics.questions import answer


def answer_step(client: ClientData, model: Classifier, request: EvaluateRequest) -> Arrays:
    worker = client.worker
    pool = client.worker.pool
    sums = Arrays()
    decision = Decision.model_validate_json(request.decision)
    left_out = set(request.left_out)
    everyone = (name for name in worker.federation.holdings if name not in left_out)
    names = tuple(everyone) if request.for_all else (client.name,)
    # Several questions follow each other about one model, so its logits are kept.
    digest = digest_of(request.model, request.variant)
    if digest != worker.scored_model:
        worker.scored_model = digest
        worker.scored_logits = {}
    for split in wire.SPLITS:
        given = unnest(f"{split}/", request.payloads)
        if given:
            rows = np.concatenate([getattr(worker.federation.holdings[n], split) for n in names])
            key = (names, split)
            if key not in worker.scored_logits:
                examples = worker.load(rows) if request.for_all else client.examples(split)
                worker.scored_logits[key] = logits_of(model, examples)
            outputs = Outputs(
                worker.scored_logits[key], pool.labels[rows], pool.groups[rows], decision
            )
            sums |= nest(f"{split}/", answer(request.step, given, outputs))
    return sums
