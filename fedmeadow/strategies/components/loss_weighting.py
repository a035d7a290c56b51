"""What q-FedAvg and AFL share: weights from the loss of the model as each client received it."""

import numpy as np
import torch

from fedmeadow.common.arrays import Array
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed, Round, Update

RECEIVED_LOSS = "received-loss"


class WeighsByLoss(Part):
    slots = frozenset({Slot.WEIGHTS})
    needs_cohort = True

    def train(self, local: Local, proceed: Proceed) -> Trained:
        with torch.no_grad():
            logits = local.model.classify(local.model.extract(local.examples.inputs))
        loss = local.model.task.criterion(logits, local.examples.labels)
        trained = proceed()
        local.reported[RECEIVED_LOSS] = float(loss)
        return trained

    def check(self, update: Update) -> None:
        update.number(RECEIVED_LOSS)

    def losses(self, round_: Round) -> Array:
        return np.array([update.metrics[RECEIVED_LOSS] for update in round_.updates])
