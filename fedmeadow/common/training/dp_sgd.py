"""DP-SGD (Abadi et al., 2016): secret batches, a clipped gradient for each example, and noise.

The unit is a group of examples, such as a patient. A batch takes a group whole or not at all, and
a group adds the mean of its examples' clipped gradients, which is no longer than the clip.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from fedmeadow.common.arrays import nest
from fedmeadow.common.errors import PrivacyError, explain, import_extra
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.notices import UNSENT
from fedmeadow.common.privacy import noise
from fedmeadow.common.privacy.accountant import Gaussian
from fedmeadow.common.training.batches import Batches
from fedmeadow.common.training.loop import train_with
from fedmeadow.common.training.plan import Groups, Plan, Tensors, Trained
from fedmeadow.common.training.step import EagerStep, WholeLoss

_GRADIENT_VALUES = 1 << 24  # of single examples, held at once
_FEWEST_AT_ONCE = 4
_MOST_AT_ONCE = 256


def train_privately(
    mechanism: Gaussian,
    clip: float,
    model: Classifier,
    examples: Examples,
    plan: Plan,
    units: int | None = None,
) -> Trained:
    """Train, and return a loss of 0, since the true one depends on the data.

    `units` stands in for the number of groups, where the true one is secret.
    """
    if plan.mixed_in or plan.ascent:
        raise PrivacyError("DP-SGD cannot mix examples in, or take a batch's gradient twice.")
    # Batch statistics would carry one example into the others' gradients, and into the buffers.
    settings = plan.settings.changed(freeze_norm=True, precision="fp32")
    # With known draws, an example would show in which dropout and crops the later ones get.
    plan = replace(plan, settings=settings, seed=noise.secret_seed())
    sampler = _Sampler(model, examples, plan)
    trained = Classifier.on_features(model.head) if model.backbone_is_frozen else model
    expected_batch = (units or sampler.units) * mechanism.rate
    step = partial(PrivateStep, mechanism.noise_multiplier, clip, expected_batch, sampler)
    return train_with(step, sampler.batches(mechanism), trained, examples, plan)


class _Sampler:
    """It draws Poisson batches of groups, and loads them in pieces, as a group may be large."""

    def __init__(self, model: Classifier, examples: Examples, plan: Plan) -> None:
        self._model = model
        self._examples = examples
        self._plan = plan
        self._generator = torch.Generator().manual_seed(plan.seed)
        groups = torch.arange(len(examples)) if examples.groups is None else examples.groups.cpu()
        _, self._group_of, self._sizes = np.unique(
            groups.numpy(), return_inverse=True, return_counts=True
        )
        self.units = len(self._sizes)

    def batches(self, mechanism: Gaussian) -> Batches:
        """Yield each batch as the positions of its examples, and the sizes of their groups."""
        for _ in range(mechanism.steps):
            drawn = noise.poisson_sample(self.units, mechanism.rate)
            rows = np.flatnonzero(np.isin(self._group_of, drawn))
            yield torch.from_numpy(rows), torch.from_numpy(self._sizes[self._group_of[rows]])

    def load(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs of the layers that train, and the labels."""
        inputs, labels = self._examples.take(rows, self._generator)
        if self._plan.augment:
            kind = self._model.inputs
            policy = self._plan.augmentation
            draws = kind.draw_augmentation(policy, len(rows), self._generator)
            inputs = kind.augment(policy, inputs, draws.to(labels.device))
        if self._model.backbone_is_frozen:
            inputs = self._model.extract(inputs)
        return inputs, labels


class PrivateStep(EagerStep):
    """A step of DP-SGD. Opacus clips and adds up the gradients, and the noise is ours.

    Opacus's noise is not secure. The model sees each example alone, so no layer of anyone's model
    can mix two of them.
    """

    def __init__(
        self,
        noise_multiplier: float,
        clip: float,
        expected_batch: float,
        sampler: _Sampler,
        model: Classifier,
        plan: Plan,
        groups: Groups,
        device: torch.device,
    ) -> None:
        super().__init__(model, plan, groups, device)
        self._deviation = noise_multiplier * clip
        self._expected_batch = expected_batch
        self._clip = clip
        self._sampler = sampler
        self._device = device
        chosen = {id(parameter) for parameter in chain(*groups)}
        named = model.named_parameters()
        self._trained: dict[str, Any] = {
            name: weight for name, weight in named if id(weight) in chosen
        }
        opacus = import_extra("opacus.optimizers", "privacy", "privacy.epsilon")
        self._clipper = opacus.DPOptimizer(
            torch.optim.SGD(self._trained.values()),  # it never steps
            noise_multiplier=0.0,
            max_grad_norm=clip,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        size = sum(parameter.numel() for parameter in self._trained.values())
        self._loss = WholeLoss(model)
        self._at_once = min(max(_GRADIENT_VALUES // size, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
        self._vectorised = True

    def find_gradients(self, rows: Tensor, group_sizes: Tensor) -> Tensor:
        """Leave the noisy gradient of one of the sampler's batches in the parameters."""
        for piece, group_size in self._pieces(rows, group_sizes):
            found = self._by_example(*self._sampler.load(piece))
            self._clipper.max_grad_norm = self._clip / group_size
            for name, parameter in self._trained.items():
                # One example's NaN would spoil the whole sum, and so show through any noise.
                parameter.grad_sample = found[name].nan_to_num(0.0, 0.0, 0.0).div_(group_size)
            self._clipper.clip_and_accumulate()
        for parameter in self._trained.values():  # an empty batch gets its noise too
            total = parameter.summed_grad if len(rows) else torch.zeros_like(parameter)
            noisy = torch.from_numpy(noise.with_noise(total.cpu().numpy(), self._deviation))
            parameter.grad = torch.empty_like(parameter).copy_(noisy).div_(self._expected_batch)
            parameter.grad_sample = parameter.summed_grad = None
        return torch.zeros((), device=self._device)

    def _pieces(self, rows: Tensor, group_sizes: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Yield few enough examples to hold their gradients, all from groups of one size."""
        for group_size in group_sizes.unique().tolist():
            for piece in rows[group_sizes == group_size].split(self._at_once):
                yield piece, group_size

    def _by_example(self, inputs: Tensor, labels: Tensor) -> Tensors:
        """Return the gradients, with a row for each example."""
        batches_of_one = inputs[:, None], labels[:, None]
        if self._vectorised:
            weights = {name: parameter.detach() for name, parameter in self._trained.items()}
            try:
                of_all = vmap(grad(self._loss_of), (None, 0, 0), randomness="different")
                found: Tensors = of_all(weights, *batches_of_one)
                return found
            except Exception as error:  # also a compiler's; a fault of the model recurs below
                UNSENT.note(f"DP-SGD takes examples one by one: {explain(error).splitlines()[0]}")
                self._vectorised = False
        leaves = list(self._trained.values())
        rows = []
        for example in zip(*batches_of_one, strict=True):
            loss = self._loss_of(self._trained, *example)
            rows.append(torch.autograd.grad(loss, leaves, materialize_grads=True))
        return dict(zip(self._trained, map(torch.stack, zip(*rows, strict=True)), strict=True))

    def _loss_of(self, weights: Tensors, inputs: Tensor, labels: Tensor) -> Tensor:
        # Copies, so that no layer can keep anything of this example, for the next or the server.
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        state = nest("model.", {**buffers, **weights})
        loss: Tensor = functional_call(self._loss, state, (self.plan, weights, inputs, labels))[0]
        return loss
