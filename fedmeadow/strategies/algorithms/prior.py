"""The method `prior`."""

import torch

from fedmeadow.common.arrays import Arrays
from fedmeadow.strategies.components.heads.head_tools import log_counts
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Clients, Local, Release


class Prior(Part):
    """Personalisation by Bayes' rule: add the log of a client's class counts to balanced logits."""

    name = "prior"
    declares = Declaration(
        why_not_private="it needs counts of classes, which are withheld", finish_only=True
    )

    @property
    def personalises(self) -> bool:
        return True

    def finish(self, model: Arrays, clients: Clients) -> Arrays:
        return model

    def personalise(self, local: Local, release: Release) -> None:
        if not release.has_global_head:
            return  # a head trained on this client alone has learnt its prior already
        offset = log_counts(local)
        if not release.balanced:
            offset -= torch.tensor(release.pooled_counts).clamp(min=1).log().to(offset)
        local.model.adopt(release.model).shift(offset)
