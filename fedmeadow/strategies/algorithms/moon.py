"""The method `moon`."""

from copy import deepcopy
from dataclasses import dataclass, field

import torch
from pydantic import Field
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from fedmeadow.common.arrays import nest, unnest
from fedmeadow.common.config.table import Table
from fedmeadow.common.models.classifier import Classifier, to_arrays, to_tensors
from fedmeadow.common.models.modes import forward_hooks
from fedmeadow.common.training.plan import Batch, Tensors, Term, Trained
from fedmeadow.strategies.contract.declaration import ANY_TASK, MIXES_EXAMPLES, Declaration
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Local, Proceed

_NEAR = "received/"
_FAR = "previous/"


@dataclass(frozen=True)
class Contrast:
    """MOON's loss term. `architecture` gives the computation, and the tensors both weights."""

    architecture: Classifier = field(compare=False)
    options: "Moon.Options"
    hooks: list[tuple[str, object]]  # in which two clients' architectures may differ

    def __call__(self, _parameters: Tensors, batch: Batch, tensors: Tensors) -> Tensor:
        def similarity(prefix: str) -> Tensor:
            weights = unnest(prefix, tensors)
            inputs = self.architecture.preprocessing(batch.inputs)
            backbone = self.architecture.backbone
            with torch.no_grad():
                other = functional_call(backbone, weights, inputs, tie_weights=False)
            return F.cosine_similarity(batch.features.float(), other.float())

        near = similarity(_NEAR)
        far = similarity(_FAR)
        return self.options.mu * F.softplus((far - near) / self.options.temperature).mean()


class Moon(Part):
    """MOON (Li, He and Song, 2021): keep features nearer the global model than the last local."""

    name = "moon"
    declares = Declaration(
        tasks=ANY_TASK,
        private_under=("client",),
        why_not_private=MIXES_EXAMPLES,
        predicts_locally=True,
        needs_trained_backbone="its loss acts on the features alone",
    )
    keeps_state = True

    class Options(Table):
        mu: float = Field(5.0, ge=0)
        """μ, the factor on the contrastive loss."""
        temperature: float = Field(0.5, gt=0)
        """The temperature of the contrastive loss."""

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        reference = deepcopy(local.model).eval()
        received = reference.backbone.state_dict()
        previous = {name: tensor.clone() for name, tensor in received.items()}
        for name, tensor in to_tensors(local.private).items():
            previous[name].copy_(tensor)  # which keeps the model's device and memory format
        tensors = nest(_NEAR, received) | nest(_FAR, previous)
        contrast = Contrast(reference, self.options, forward_hooks(reference))
        local.plan.terms.append(Term(contrast, tensors))
        trained = proceed()
        local.private.update(to_arrays(local.model.backbone.state_dict()))
        return trained
