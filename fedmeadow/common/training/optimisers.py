"""The clients' optimisers. Each lives for one round."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fedmeadow.common.config.settings import Train

_FUSED_ON = ("cpu", "cuda", "mps")


class Optimiser:
    """The backward pass and the step of one round's training.

    With `scaled`, which fp16 needs, the loss is scaled up so that small gradients survive.
    """

    def __init__(self, parameters: list[nn.Parameter], settings: Train, scaled: bool) -> None:
        self._parameters = parameters
        self._settings = settings
        self._fused = parameters[0].device.type in _FUSED_ON
        # It starts low, since a round is too short to skip steps until it has found its level.
        self._scaler = torch.amp.GradScaler(parameters[0].device.type, 2.0**10) if scaled else None
        self.forget_gradients()

    def backward(self, loss: Tensor) -> None:
        """Leave the gradients of `loss` in the parameters, at their true scale."""
        if self._scaler is None:
            loss.backward()
        else:
            self._scaler.scale(loss).backward()
            self._scaler.unscale_(self._driven)

    def descend(self) -> None:
        """Make a step with the parameters' gradients, and then drop those."""
        if self._scaler is None:
            self._driven.step()
        else:
            self._scaler.step(self._driven)
            self._scaler.update()
        self.forget_gradients()

    @property
    def _driven(self) -> torch.optim.Optimizer:
        raise NotImplementedError

    def forget_gradients(self) -> None:
        """Drop the parameters' gradients."""
        for parameter in self._parameters:
            parameter.grad = None


class Sgd(Optimiser):
    """Fused SGD without PyTorch's Optimizer class, whose overhead shows in a small model's step."""

    # What a GradScaler reads, with `param_groups`. It then sets `found_inf`, and need not wait.
    _step_supports_amp_scaling = True

    def __init__(self, parameters: list[nn.Parameter], settings: Train, scaled: bool) -> None:
        super().__init__(parameters, settings, scaled)
        self.lr: float | Tensor = settings.lr  # a recorded step reads it from a tensor
        self.param_groups = [{"params": parameters}]
        self.momenta = [torch.zeros_like(p) if settings.momentum else None for p in parameters]

    @property
    def _driven(self) -> torch.optim.Optimizer:
        return cast(torch.optim.Optimizer, self)

    def step(self) -> None:
        """Move the parameters that have a gradient."""
        moved = [place for place, weight in enumerate(self._parameters) if weight.grad is not None]
        parameters: list[Any] = [self._parameters[place] for place in moved]
        with torch.no_grad():
            sgd(
                parameters,
                [parameter.grad for parameter in parameters],
                [self.momenta[place] for place in moved] if self._settings.momentum else [],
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
    """PyTorch's fused AdamW, with `train.momentum` as its first beta."""

    def __init__(self, parameters: list[nn.Parameter], settings: Train, scaled: bool) -> None:
        super().__init__(parameters, settings, scaled)
        self._adamw = torch.optim.AdamW(
            parameters,
            settings.lr,
            betas=(settings.momentum, 0.999),
            weight_decay=settings.weight_decay,
            fused=self._fused,
        )

    @property
    def _driven(self) -> torch.optim.Optimizer:
        return self._adamw


def make_optimiser(parameters: list[nn.Parameter], settings: Train, scaled: bool) -> Optimiser:
    """Return the optimiser that `train.optimiser` names."""
    kinds: dict[str, type[Optimiser]] = {"sgd": Sgd, "adamw": AdamW}
    return kinds[settings.optimiser](parameters, settings, scaled)
