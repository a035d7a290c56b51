"""The clients' optimisers. Each lives for one round."""

from abc import ABC, abstractmethod
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedmeadow.common.config.settings import Train

_FUSED_ON = ("cpu", "cuda", "mps")


class Optimiser(ABC):
    """The backward pass and the fused step of one round's training.

    It does without PyTorch's Optimizer class, whose overhead shows in a small model's step. With
    `scaled`, which fp16 needs, the loss is scaled up so that small gradients survive.

    Attributes:
        lr: The learning rate. A recorded step reads it from a tensor.
        state: All that it remembers between steps. Zeros make it a fresh one.
    """

    # What a GradScaler reads, with `param_groups`. It then sets `found_inf`, and need not wait.
    _step_supports_amp_scaling = True

    def __init__(self, parameters: list[nn.Parameter], settings: Train, scaled: bool) -> None:
        self.lr: float | Tensor = settings.lr
        self.param_groups = [{"params": parameters}]
        self._parameters = parameters
        self._settings = settings
        self._fused = parameters[0].device.type in _FUSED_ON
        self._states = [self._fresh_state(parameter) for parameter in parameters]
        self.state = [tensor for state in self._states for tensor in state]
        # It starts low, since a round is too short to skip steps until it has found its level.
        self._scaler = torch.amp.GradScaler(parameters[0].device.type, 2.0**10) if scaled else None
        self.forget_gradients()

    def backward(self, loss: Tensor) -> None:
        """Leave the gradients of `loss` in the parameters, at their true scale."""
        if self._scaler is None:
            loss.backward()
        else:
            self._scaler.scale(loss).backward()
            self._scaler.unscale_(cast(torch.optim.Optimizer, self))

    def descend(self) -> None:
        """Make a step with the parameters' gradients, and then drop those."""
        if self._scaler is None:
            self.step()
        else:
            self._scaler.step(cast(torch.optim.Optimizer, self))
            self._scaler.update()
        self.forget_gradients()

    @torch.no_grad()
    def step(self) -> None:
        """Move the parameters that have a gradient."""
        moved = [place for place, weight in enumerate(self._parameters) if weight.grad is not None]
        if moved:
            states = zip(*(self._states[place] for place in moved), strict=True)
            self._move([self._parameters[place] for place in moved], *map(list, states))

    def forget_gradients(self) -> None:
        """Drop the parameters' gradients."""
        for parameter in self._parameters:
            parameter.grad = None

    @abstractmethod
    def _fresh_state(self, parameter: Tensor) -> list[Tensor]:
        """Return the zeros with which it starts for one parameter."""

    @abstractmethod
    def _move(self, parameters: list[Any], *states: list[Any]) -> None:
        """Update these parameters, given a list for each of the tensors of `_fresh_state`."""


class Sgd(Optimiser):
    """This is SGD, with `train.momentum` as its momentum."""

    def _fresh_state(self, parameter: Tensor) -> list[Tensor]:
        return [torch.zeros_like(parameter)] if self._settings.momentum else []

    def _move(self, parameters: list[Any], *states: list[Any]) -> None:
        sgd(
            parameters,
            [parameter.grad for parameter in parameters],
            states[0] if states else [],
            foreach=False,
            fused=self._fused,
            found_inf=getattr(self, "found_inf", None),
            weight_decay=self._settings.weight_decay,
            momentum=self._settings.momentum,
            lr=cast(float, self.lr),
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )


class AdamW(Optimiser):
    """AdamW, with `train.momentum` as its first beta."""

    def _fresh_state(self, parameter: Tensor) -> list[Tensor]:
        steps = parameter.new_zeros((), dtype=torch.float32)
        return [torch.zeros_like(parameter), torch.zeros_like(parameter), steps]

    def _move(self, parameters: list[Any], *states: list[Any]) -> None:
        means, squares, steps = states
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            means,
            squares,
            [],
            steps,
            foreach=False,
            fused=self._fused,
            found_inf=getattr(self, "found_inf", None),
            amsgrad=False,
            beta1=self._settings.momentum,
            beta2=0.999,
            lr=self.lr,
            weight_decay=self._settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )


def make_optimiser(parameters: list[nn.Parameter], settings: Train, scaled: bool) -> Optimiser:
    """Return the optimiser that `train.optimiser` names."""
    kinds: dict[str, type[Optimiser]] = {"sgd": Sgd, "adamw": AdamW}
    return kinds[settings.optimiser](parameters, settings, scaled)
