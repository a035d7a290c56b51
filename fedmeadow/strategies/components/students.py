"""How the server runs the models that teach and learn in a distillation."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from torch import Tensor
from torch.func import functional_call

from fedmeadow.common.arrays import unnest
from fedmeadow.common.models.classifier import BACKBONE, HEAD, Classifier
from fedmeadow.common.models.modes import batch_statistics, scaled
from fedmeadow.strategies.contract.sub_model import SubModel


@dataclass(frozen=True)
class Outputs:
    features: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Student:
    """A narrow one computes with the first channels of its `parent`, which gets the gradient."""

    model: Classifier
    sub_model: SubModel
    parent: Classifier | None = None

    def __call__(self, inputs: Tensor) -> Outputs:
        if self.parent is None:
            return forward(self.model, inputs)
        shapes = self.sub_model.shapes
        own = {k: p[tuple(map(slice, shapes[k]))] for k, p in self.parent.named_parameters()}
        features = functional_call(self.model.backbone, unnest(BACKBONE, own), inputs)
        return Outputs(features, functional_call(self.model.head, unnest(HEAD, own), features))


@contextmanager
def as_in_training(model: Classifier, sub_model: SubModel) -> Iterator[None]:
    statistics = nullcontext(model.eval()) if model.backbone_is_frozen else batch_statistics(model)
    with statistics, scaled(model, sub_model.scale):
        yield


def forward(model: Classifier, inputs: Tensor) -> Outputs:
    """`inputs` are normalised already."""
    features = model.backbone(inputs)
    return Outputs(features, model.classify(features))
