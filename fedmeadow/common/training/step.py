"""The eager step, and the loss that the faster steps share with it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain

import torch
from torch import Tensor, nn

from fedmeadow.common.config.settings import Train
from fedmeadow.common.device import pick_precision
from fedmeadow.common.models.classifier import Classifier, trainable
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.modes import batch_norms
from fedmeadow.common.training.optimisers import make_optimiser
from fedmeadow.common.training.plan import Batch, Groups, Plan, Tensors


def set_modes(model: Classifier, examples: Examples, settings: Train) -> None:
    """Put the model in training mode, but for a frozen backbone and frozen BatchNorm."""
    model.train()
    if model.backbone_is_frozen:
        model.backbone.eval()
    # One example has no batch statistics; the running ones stand in.
    if settings.freeze_norm or min(len(examples), settings.batch_size) == 1:
        for norm in batch_norms(model).values():
            norm.eval()


@contextmanager
def training_only(model: Classifier, groups: Groups) -> Iterator[None]:
    """Spare the backward pass the parameters that the plan leaves out."""
    chosen = {id(parameter) for parameter in chain(*groups)}
    idle = [parameter for parameter in trainable(model) if id(parameter) not in chosen]
    for parameter in idle:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in idle:
            parameter.requires_grad_(True)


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
        if not self.plan.ascent:
            self.optimiser.backward(loss)
            return task_loss
        with self._uphill_of(loss):
            self.optimiser.backward(self.losses(inputs, labels)[0])
        return task_loss

    @contextmanager
    def _uphill_of(self, loss: Tensor) -> Iterator[None]:
        """Move the weights up the loss's gradient for a while. The buffers come back with them."""
        weights = list(chain(*self._groups))
        slopes = list(torch.autograd.grad(loss, weights, materialize_grads=True))
        moving = [tensor.detach() for tensor in (*weights, *self.model.buffers())]
        before = [tensor.clone() for tensor in moving]
        length = nn.utils.get_total_norm(slopes)
        climb = torch._foreach_mul(slopes, self.plan.ascent / length.clamp(min=1e-12))
        torch._foreach_add_(moving[: len(weights)], climb)
        yield
        torch._foreach_copy_(moving, before)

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
