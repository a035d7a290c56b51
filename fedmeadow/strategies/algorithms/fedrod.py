"""The method `fedrod`."""

from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import unnest
from fedmeadow.common.models.classifier import HEAD, to_arrays, trainable
from fedmeadow.common.training.plan import Batch, Tensors, Term, Trained
from fedmeadow.strategies.algorithms.balanced_softmax import BalancedSoftmax
from fedmeadow.strategies.components.heads.head_tools import (
    PRIVATE_HEAD,
    detached_logits,
    private_head,
    with_head,
)
from fedmeadow.strategies.contract.part import Slot
from fedmeadow.strategies.contract.views import Local, Proceed, Release


def personal_loss(parameters: Tensors, batch: Batch, _tensors: Tensors) -> Tensor:
    """Return the loss of the private head's logits, added to the global head's detached ones."""
    logits = batch.logits.detach() + detached_logits(parameters, PRIVATE_HEAD, batch)
    return F.cross_entropy(logits, batch.labels)


class FedRoD(BalancedSoftmax):
    """FedRoD (Chen and Chao, 2022): a balanced global head, and a private one for the residual."""

    name = "fedrod"
    slots = frozenset({Slot.OFFSET, Slot.PERSONAL})
    keeps_state = True

    def train(self, local: Local, proceed: Proceed) -> Trained:
        head = private_head(local)
        local.plan.groups = [trainable(local.model), trainable(head)]
        local.plan.terms.append(Term(personal_loss))
        trained = super().train(local, proceed)
        local.private.update(to_arrays(head.state_dict()))
        return trained

    def personalise(self, local: Local, release: Release) -> None:
        shared = unnest(HEAD, release.trained)
        summed = {name: array + local.private.get(name, 0) for name, array in shared.items()}
        local.model.adopt(with_head(release.trained, summed))
