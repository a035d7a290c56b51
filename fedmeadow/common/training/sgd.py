"""Fused SGD without PyTorch's Optimizer class, whose overhead shows in a small model's step."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fedmeadow.common.config.settings import Train


class Sgd:
    # What a GradScaler reads, with `param_groups`. It then sets `found_inf`, and need not wait.
    _step_supports_amp_scaling = True

    def __init__(self, parameters: list[nn.Parameter], settings: Train, scaled: bool) -> None:
        self._parameters, self._settings = parameters, settings
        self.param_groups = [{"params": parameters}]
        self.momenta = [torch.zeros_like(p) if settings.momentum else None for p in parameters]
        # It lives for one round, so it starts low instead of skipping steps to find its level.
        self._scaler = torch.amp.GradScaler(parameters[0].device.type, 2.0**10) if scaled else None
        self._forget_gradients()

    def backward(self, loss: Tensor) -> None:
        if self._scaler is None:
            loss.backward()
        else:
            self._scaler.scale(loss).backward()
            self._scaler.unscale_(cast(Any, self))

    def descend(self) -> None:
        if self._scaler is None:
            self.step()
        else:
            self._scaler.step(cast(Any, self))
            self._scaler.update()
        self._forget_gradients()

    def step(self) -> None:
        moved = [place for place, one in enumerate(self._parameters) if one.grad is not None]
        parameters: list[Any] = [self._parameters[place] for place in moved]
        with torch.no_grad():
            sgd(
                parameters,
                [parameter.grad for parameter in parameters],
                [self.momenta[place] for place in moved] if self._settings.momentum else [],
                foreach=False,
                fused=self._parameters[0].device.type in ("cpu", "cuda", "mps"),
                found_inf=getattr(self, "found_inf", None),
                weight_decay=self._settings.weight_decay,
                momentum=self._settings.momentum,
                lr=self._settings.lr,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )

    def _forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
