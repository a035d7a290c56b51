"""The eager executor of a plan: it takes a batch, makes one step, and returns the task loss."""

from contextlib import AbstractContextManager, nullcontext
from itertools import chain

import torch
from torch import Tensor, nn

from fedmeadow.common.device import pick_precision
from fedmeadow.common.inputs.examples import Values
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.training.optimisers import make_optimiser
from fedmeadow.common.training.plan import Batch, Groups, Plan, Tensors
from fedmeadow.common.training.winograd import WinogradMode


class EagerStep:
    """Forward, the plan's loss, backward, its corrections, and the optimiser."""

    def __init__(self, model: Classifier, plan: Plan, groups: Groups, device: torch.device) -> None:
        self.model = model
        self.plan = plan
        self._groups = groups
        self._precision = pick_precision(plan.settings.precision, device)
        scaled = self._precision == "fp16"
        self.optimiser = make_optimiser(list(chain(*groups)), plan.settings, scaled)
        self._parameters = plan.bind(model)
        fewer = plan.settings.winograd and (device.type, self._precision) == ("cpu", "fp32")
        self._convolutions = WinogradMode if fewer else nullcontext

    def __call__(self, inputs: Values, labels: Tensor) -> Tensor:
        plan = self.plan
        task_loss = self.find_gradients(inputs, labels)
        for correction in plan.corrections:
            with torch.no_grad():
                correction()
        if plan.settings.clip:
            for group in self._groups:
                nn.utils.clip_grad_norm_(group, plan.settings.clip)
        self.optimiser.descend()
        return task_loss.detach()

    def find_gradients(self, inputs: Values, labels: Tensor) -> Tensor:
        """Leaves them in the parameters, and returns the task loss."""
        with self._convolutions():
            loss, task_loss = plan_loss(
                self.model, self.plan, self._parameters, inputs, labels, self._precision
            )
        self.optimiser.backward(loss)
        return task_loss


class WholeLoss(nn.Module):
    """So that `functional_call` can swap the weights under the whole loss."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, plan: Plan, parameters: Tensors, inputs: Values, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        precision = pick_precision(plan.settings.precision, labels.device)
        return plan_loss(self.model, plan, parameters, inputs, labels, precision)


def plan_loss(
    model: Classifier,
    plan: Plan,
    parameters: Tensors,
    inputs: Values,
    labels: Tensor,
    precision: str,
) -> tuple[Tensor, Tensor]:
    """With the plan's terms, and without."""
    with _autocast(labels.device, precision):
        features = model.features(inputs)
        logits = (plan.classify or model.classify)(features).float()
        scores = logits if plan.offset is None else logits + plan.offset
        scores = scores if plan.mask is None else scores * plan.mask
        loss = task_loss = plan.criterion(scores, labels)
        for term in plan.terms:
            loss = loss + term(Batch(inputs, labels, features, logits, parameters, plan.offset))
    return loss, task_loss


def _autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)
