"""The executors of a plan. Each takes a batch, makes one step, and returns the task loss."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.device import pick_precision
from fedmeadow.common.inputs.examples import Values
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.training.cuda_graphs import Recording
from fedmeadow.common.training.optimisers import Sgd, make_optimiser
from fedmeadow.common.training.plan import Batch, Groups, Plan


class EagerStep:
    """Forward, the plan's loss, backward, its corrections, and the optimiser."""

    def __init__(self, model: Classifier, plan: Plan, groups: Groups, device: torch.device) -> None:
        self.model, self.plan, self._groups = model, plan, groups
        self._precision = pick_precision(plan.settings.precision, device)
        scaled = self._precision == "fp16"
        self.optimiser = make_optimiser(list(chain(*groups)), plan.settings, scaled)
        self._parameters = plan.bind(model)

    def __call__(self, inputs: Values, labels: Tensor) -> Tensor:
        plan = self.plan
        with _autocast(labels.device, self._precision):
            features = self.model.features(inputs)
            logits = (plan.classify or self.model.classify)(features).float()
            scores = logits if plan.offset is None else logits + plan.offset
            scores = scores if plan.mask is None else scores * plan.mask
            loss = task_loss = plan.criterion(scores, labels)
            for term in plan.terms:
                batch = Batch(inputs, labels, features, logits, self._parameters, plan.offset)
                loss = loss + term(batch)
        self.optimiser.backward(loss)
        for correction in plan.corrections:
            with torch.no_grad():
                correction()
        if plan.settings.clip:
            for group in self._groups:
                nn.utils.clip_grad_norm_(group, plan.settings.clip)
        self.optimiser.descend()
        return task_loss.detach()


def choose_step(
    model: Classifier, plan: Plan, groups: Groups, device: torch.device
) -> EagerStep | Recording:
    if plan.settings.cuda_graphs and _can_replay(model, plan):
        return _recorded_step(model, plan, groups, device)
    return EagerStep(model, plan, groups, device)


def _can_replay(model: Classifier, plan: Plan) -> bool:
    """A graph serves many clients, and of a client's own tensors only the offset is copied in."""
    own = plan.terms or plan.corrections or plan.classify or plan.mask is not None
    usual = plan.criterion == F.cross_entropy and plan.settings.optimiser == "sgd"
    hooked = any(module._forward_hooks for module in model.modules())
    finished = model.power is not None or model.offset is not None
    on_cuda = next(model.parameters()).is_cuda
    return (
        on_cuda and usual and plan.settings.precision != "fp16" and not (own or hooked or finished)
    )


def _recorded_step(
    model: Classifier, plan: Plan, groups: Groups, device: torch.device
) -> Recording:
    """The model's recorded step if it still fits, reset to the state of a fresh one."""
    places = [
        [tensor.data_ptr() for tensor in own] for own in (*groups, model.state_dict().values())
    ]
    key = plan.settings, plan.offset is None, places, [one.training for one in model.modules()]
    if not (isinstance(recording := model.recording, Recording) and recording.key == key):
        own = replace(plan, offset=None if plan.offset is None else plan.offset.clone())
        recording = model.recording = Recording(key, EagerStep(model, own, groups, device))
    step = recording.step
    assert isinstance(step, EagerStep)
    assert isinstance(step.optimiser, Sgd)
    if step.plan.offset is not None and plan.offset is not None:
        step.plan.offset.copy_(plan.offset)
    if momenta := [one for one in step.optimiser.momenta if one is not None]:
        torch._foreach_zero_(momenta)
    return recording


def _autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)
