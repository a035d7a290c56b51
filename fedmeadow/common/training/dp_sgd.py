"""DP-SGD (Abadi et al., 2016): secret batches, a clipped gradient for each example, and noise."""

from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from fedmeadow.common.arrays import nest
from fedmeadow.common.errors import explain, import_extra
from fedmeadow.common.inputs.examples import Examples, Values, each
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.privacy import noise
from fedmeadow.common.privacy.accountant import Gaussian
from fedmeadow.common.training.loop import Batches, train_with
from fedmeadow.common.training.plan import Groups, Plan, Tensors, Trained
from fedmeadow.common.training.remarks import remark
from fedmeadow.common.training.step import EagerStep, WholeLoss

_GRADIENT_VALUES = 1 << 24  # of single examples, held at once
_FEWEST_AT_ONCE = 4


def train_privately(
    mechanism: Gaussian, clip: float, model: Classifier, examples: Examples, plan: Plan
) -> Trained:
    """The loss that it returns is 0, since the true one depends on the data."""
    # Batch statistics would carry one example into the others' gradients, and into the buffers.
    settings = plan.settings.changed(freeze_norm=True, precision="fp32", cuda_graphs=False)
    # With known draws, an example would show in which dropout and crops the later ones get.
    plan = replace(plan, settings=settings, seed=noise.secret_seed())
    drawn, trained = _poisson_batches(model, examples, plan, mechanism), model
    if model.backbone_is_frozen:
        trained = Classifier.on_features(model.head)
        drawn = ((model.extract(own) if len(labels) else own, labels) for own, labels in drawn)
    step = partial(PrivateStep, mechanism.noise_multiplier, clip, len(examples) * mechanism.rate)
    return train_with(step, drawn, trained, examples, plan)


def _poisson_batches(
    model: Classifier, examples: Examples, plan: Plan, mechanism: Gaussian
) -> Batches:
    kind, generator = model.inputs, torch.Generator().manual_seed(plan.seed)
    for _ in range(mechanism.steps):
        rows = torch.from_numpy(noise.poisson_sample(len(examples), mechanism.rate))
        inputs, labels = examples.take(rows)
        if plan.augment and len(rows):
            draws = kind.draw_augmentation(plan.augmentation, len(rows), generator)
            inputs = kind.augment(plan.augmentation, inputs, draws.to(examples.device))
        yield inputs, labels


class PrivateStep(EagerStep):
    """Opacus clips and adds up the gradients. The noise is ours, as its own is not secure.

    The model sees each example alone, so no layer of anyone's model can mix two of them.
    """

    def __init__(
        self,
        noise_multiplier: float,
        clip: float,
        expected_batch: float,
        model: Classifier,
        plan: Plan,
        groups: Groups,
        device: torch.device,
    ) -> None:
        super().__init__(model, plan, groups, device)
        self._deviation, self._expected_batch = noise_multiplier * clip, expected_batch
        chosen = {id(parameter) for parameter in chain(*groups)}
        named = model.named_parameters()
        self._trained: dict[str, Any] = {name: one for name, one in named if id(one) in chosen}
        opacus = import_extra("opacus.optimizers", "privacy", "privacy.epsilon")
        self._clipper = opacus.DPOptimizer(
            torch.optim.SGD(self._trained.values()),  # it never steps
            noise_multiplier=0.0,
            max_grad_norm=clip,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        size = sum(parameter.numel() for parameter in self._trained.values())
        self._loss, self._at_once = WholeLoss(model), max(_GRADIENT_VALUES // size, _FEWEST_AT_ONCE)
        self._vectorised = True

    def find_gradients(self, inputs: Values, labels: Tensor) -> Tensor:
        for start in range(0, len(labels), self._at_once):
            some = itemgetter(slice(start, start + self._at_once))
            found = self._by_example(each(inputs, some), some(labels))
            for name, parameter in self._trained.items():
                # One example's NaN would spoil the whole sum, and so show through any noise.
                parameter.grad_sample = found[name].nan_to_num(0.0, 0.0, 0.0)
            self._clipper.clip_and_accumulate()
        for parameter in self._trained.values():  # an empty batch gets its noise too
            total = parameter.summed_grad if len(labels) else torch.zeros_like(parameter)
            noisy = torch.from_numpy(noise.with_noise(total.cpu().numpy(), self._deviation))
            parameter.grad = torch.empty_like(parameter).copy_(noisy).div_(self._expected_batch)
            parameter.grad_sample = parameter.summed_grad = None
        return torch.zeros((), device=labels.device)

    def _by_example(self, inputs: Values, labels: Tensor) -> Tensors:
        """The gradients, with a row for each example."""
        batches_of_one = each(inputs, lambda tensor: tensor[:, None]), labels[:, None]
        if self._vectorised:
            weights = {name: parameter.detach() for name, parameter in self._trained.items()}
            try:
                of_all = vmap(grad(self._loss_of), (None, 0, 0), randomness="different")
                found: Tensors = of_all(weights, *batches_of_one)
                return found
            except Exception as error:  # also a compiler's; a fault of the model recurs below
                remark(f"DP-SGD takes examples one by one: {explain(error).splitlines()[0]}")
                self._vectorised = False
        rows = []
        for own in map(itemgetter, range(len(labels))):
            loss = self._loss_of(self._trained, *(each(one, own) for one in batches_of_one))
            leaves = list(self._trained.values())
            rows.append(torch.autograd.grad(loss, leaves, materialize_grads=True))
        return dict(zip(self._trained, map(torch.stack, zip(*rows, strict=True)), strict=True))

    def _loss_of(self, weights: Tensors, inputs: Values, labels: Values) -> Tensor:
        # Copies, so that no layer can keep anything of this example, for the next or the server.
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        state = nest("model.", {**buffers, **weights})
        loss: Tensor = functional_call(self._loss, state, (self.plan, weights, inputs, labels))[0]
        return loss
