"""The eager step, and the batches and the loss that the faster steps share with it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain

import torch
from torch import Tensor, nn

from fedmeadow.common.config.settings import Train
from fedmeadow.common.device import pick_precision
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.modes import batch_norms
from fedmeadow.common.training.optimisers import make_optimiser
from fedmeadow.common.training.plan import Batch, Groups, Plan, Tensors

Batches = Iterator[tuple[Tensor, Tensor]]


def set_modes(model: Classifier, examples: Examples, settings: Train) -> None:
    """Put the model in training mode, but for a frozen backbone and frozen BatchNorm."""
    model.train()
    if model.backbone_is_frozen:
        model.backbone.eval()
    # One example has no batch statistics; the running ones stand in.
    if settings.freeze_norm or min(len(examples), settings.batch_size) == 1:
        for norm in batch_norms(model).values():
            norm.eval()


def batches(model: Classifier, examples: Examples, plan: Plan) -> Batches:
    """Yield shuffled batches. Draws are made on the CPU, so every device sees the same ones."""
    modality = model.inputs
    generator = torch.Generator().manual_seed(plan.seed)
    device = examples.device
    count = len(examples)
    size = plan.settings.batch_size
    policy = plan.augmentation
    starts = list(range(0, count, size))
    if len(starts) > 1 and count % size == 1 and batch_norms(model):
        starts.pop()  # BatchNorm cannot train on a last batch of one
    for _ in range(plan.settings.epochs):
        order = torch.randperm(count, generator=generator).to(device)
        draws = None
        if plan.augment:
            draws = modality.draw_augmentation(policy, count, generator).to(device)
        for start, stop in zip(starts, [*starts[1:], count], strict=False):
            inputs, labels = examples.take(order[start:stop])
            if draws is not None:
                inputs = modality.augment(policy, inputs, draws[start:stop])
            yield inputs, labels


class EagerStep:
    """One step runs the forward pass, the plan's loss and corrections, and the optimiser."""

    def __init__(self, model: Classifier, plan: Plan, groups: Groups, device: torch.device) -> None:
        self.model = model
        self.plan = plan
        self._groups = groups
        self._precision = pick_precision(plan.settings.precision, device)
        scaled = self._precision == "fp16"
        self.optimiser = make_optimiser(list(chain(*groups)), plan.settings, scaled)
        self._parameters = plan.bind(model)

    def __call__(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Make one step, and return its task loss."""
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

    def find_gradients(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Leave the batch's gradients in the parameters, and return its task loss."""
        loss, task_loss = self.losses(inputs, labels)
        self.optimiser.backward(loss)
        return task_loss

    def losses(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Run the forward pass, and return the whole loss and the task loss."""
        return plan_loss(self.model, self.plan, self._parameters, inputs, labels, self._precision)


class WholeLoss(nn.Module):
    """`plan_loss` as a module, so that `functional_call` can swap the weights under it."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, plan: Plan, parameters: Tensors, inputs: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        precision = pick_precision(plan.settings.precision, labels.device)
        return plan_loss(self.model, plan, parameters, inputs, labels, precision)


def plan_loss(
    model: Classifier,
    plan: Plan,
    parameters: Tensors,
    inputs: Tensor,
    labels: Tensor,
    precision: str,
) -> tuple[Tensor, Tensor]:
    """Return the loss with the plan's terms, and the task loss without them."""
    with _autocast(labels.device, precision):
        features = model.features(inputs)
        logits = (plan.classify or model.classify)(features).float()
        scores = logits if plan.offset is None else logits + plan.offset
        if plan.mask is not None:
            scores = scores * plan.mask
        loss = task_loss = plan.criterion(scores, labels)
        for term in plan.terms:
            loss = loss + term(Batch(inputs, labels, features, logits, parameters, plan.offset))
    return loss, task_loss


def _autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)
