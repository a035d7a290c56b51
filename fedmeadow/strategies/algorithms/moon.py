"""MOON (Li, He and Song, 2021): draw features to the global model's, away from the last local."""

from copy import deepcopy

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.config.settings import Table
from fedmeadow.common.models.classifier import to_arrays, to_tensors
from fedmeadow.common.training.loop import Batch, Trained
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Local, Proceed


class Moon(Part):
    name = "moon"
    keeps_state = True
    predicts_locally = True

    class Options(Table):
        mu: float = Field(5.0, ge=0)
        temperature: float = Field(0.5, gt=0)

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        received = deepcopy(local.model).eval()
        previous = deepcopy(received)
        if local.private:
            previous.backbone.load_state_dict(to_tensors(local.private))

        def contrast(batch: Batch) -> Tensor:
            with torch.no_grad():
                references = [model.features(batch.inputs) for model in (received, previous)]
            near, far = (F.cosine_similarity(batch.features.float(), r.float()) for r in references)
            return self.options.mu * F.softplus((far - near) / self.options.temperature).mean()

        local.plan.terms.append(contrast)
        trained = proceed()
        local.private.update(to_arrays(local.model.backbone.state_dict()))
        return trained
