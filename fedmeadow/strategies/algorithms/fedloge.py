"""The method `fedloge`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional as F

from fedmeadow.common.arrays import Arrays, unnest
from fedmeadow.common.config.table import Table
from fedmeadow.common.models.classifier import HEAD, OFFSET, to_arrays, trainable
from fedmeadow.common.training.plan import Batch, FixedHead, Tensors, Term
from fedmeadow.strategies.components.heads.frames import nearest_angles, sparse_frame
from fedmeadow.strategies.components.heads.head_tools import (
    NEW_CLIENT_EPOCHS,
    PRIVATE_HEAD,
    detached_logits,
    linear_head,
    private_head,
    train_head,
    with_head,
)
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.part import Slot
from fedmeadow.strategies.contract.roles import (
    Adviser,
    FitsSubModels,
    OffersAlternatives,
    TrainsInAnyLoop,
)
from fedmeadow.strategies.contract.sub_model import SubModel
from fedmeadow.strategies.contract.views import Clients, Local, Release

FRAME = "frame"


def realign_global(head: Arrays, scale: float) -> Arrays:
    """Return the head of GA-FR, in which every row has the length `scale`."""
    norms = np.linalg.norm(head["weight"], axis=1, keepdims=True).clip(min=1e-12)
    return head | {"weight": scale * head["weight"] / norms}


def realign_local(shared: Arrays, private: Arrays, form: str) -> Arrays:
    """Return the head of LA-FR: the global head's directions at the private head's lengths."""
    weight = np.linalg.norm(private["weight"], axis=1, keepdims=True) * shared["weight"]
    realigned = shared | {"weight": weight}
    if form == "paper":
        return realigned
    return {name: realigned[name] + private[name] for name in realigned}


def global_head_loss(parameters: Tensors, batch: Batch, _tensors: Tensors) -> Tensor:
    """Return the auxiliary global head's loss, on features that are detached."""
    logits = detached_logits(parameters, HEAD, batch).float()
    return F.cross_entropy(logits if batch.offset is None else logits + batch.offset, batch.labels)


def private_head_loss(parameters: Tensors, batch: Batch, _tensors: Tensors) -> Tensor:
    """Return the private head's loss, on features that are detached."""
    return F.cross_entropy(detached_logits(parameters, PRIVATE_HEAD, batch).float(), batch.labels)


class FedLoGe(Adviser, OffersAlternatives, FitsSubModels, TrainsInAnyLoop):
    """FedLoGe (Xiao et al., 2024): one backbone trained against a frozen sparse classifier.

    The model's own head is the auxiliary global head. It and each client's private head learn from
    detached features, and are realigned after training into a global and a personal model.
    """

    name = "fedloge"
    declares = Declaration(
        why_not_private="it needs counts of classes, which are withheld",
        balances=True,
        finish_options=("ga-fr", "scale", "la-fr", "la-fr-form"),
    )
    slots = frozenset({Slot.HEAD, Slot.PERSONAL})

    class Options(Table):
        sse_c: bool = True
        """Whether the backbone trains against the frozen sparse classifier, SSE-C."""
        norm: float = Field(2.0, gt=0, le=10)
        """The length of each row of the frozen classifier."""
        sparsity: float = Field(0.6, ge=0, lt=1)
        """The share of the frozen classifier's entries that are zero. 0 gives a dense simplex."""
        steps: int = Field(10_000, ge=0)
        """The Adam steps that build the frozen classifier."""
        global_head: bool = True
        """Whether a global head learns beside it."""
        local_heads: bool = True
        """Whether each client keeps a private head."""
        ga_fr: bool = True
        """Whether the global head is realigned after training."""
        scale: float = Field(1.7, gt=0)
        """The length of each row after GA-FR."""
        la_fr: bool = True
        """Whether the personal heads are realigned after training."""
        la_fr_form: Literal["code", "paper"] = "code"
        """LA-FR as the authors' code computes it, which adds the private head, or as their paper
        states it."""

        @model_validator(mode="after")
        def _has_a_head(self) -> Self:
            if not (self.sse_c or self.global_head):
                raise ValueError("without both sse-c and global-head there is no classifier")
            return self

    options: Options

    def __init__(self, options: Table | None = None) -> None:
        super().__init__(options)
        self.keeps_state = self.options.local_heads
        self.declares = replace(
            self.declares, balances=self.options.ga_fr, needs_one_architecture=self.options.sse_c
        )
        if not self.options.global_head:
            reason = "without global-head nothing is shared"
            self.declares = replace(self.declares, freezes_head=True, needs_trained_backbone=reason)

    def begin(self, model: Arrays) -> Arrays:
        options = self.options
        classes, width = linear_head(self.name, model)["weight"].shape
        if options.sse_c:
            generator = torch.Generator().manual_seed(self.seed)
            frame = sparse_frame(
                classes, width, options.norm, options.sparsity, options.steps, generator
            )
            self.state = to_arrays({FRAME: frame})
        return model if options.global_head else self._with_frame_as_head(model)

    def advise(self, model: Arrays) -> list[str]:
        classes, width = linear_head(self.name, model)["weight"].shape
        if width >= classes or not self.options.sse_c:
            return []
        angle = math.degrees(nearest_angles(torch.tensor(self.state[FRAME])).min())
        return [
            f"{width} features cannot hold {classes} classes at equal angles. The smallest angle "
            f"of the frozen classifier is {angle:.1f} degrees."
        ]

    def payload(self) -> Arrays:
        return self.state

    def narrow(self, payload: Arrays, sub_model: SubModel) -> Arrays:
        return {name: frame[:, sub_model.features] for name, frame in payload.items()}

    @contextmanager
    def training(self, local: Local) -> Iterator[None]:
        model = local.model
        plan = local.plan
        plan.groups = [trainable(model)]
        if self.options.sse_c:
            frame = torch.tensor(local.received[FRAME], device=local.examples.device)
            plan.classify = FixedHead(frame)
            plan.groups = [trainable(model.backbone)]
            if self.options.global_head:
                plan.groups.append(list(model.head.parameters()))
                plan.terms.append(Term(global_head_loss))
        if not self.options.local_heads:
            yield
            return
        head = private_head(local)
        plan.groups.append(list(head.parameters()))
        plan.terms.append(Term(private_head_loss))
        yield
        local.private.update(to_arrays(head.state_dict()))

    def alternatives(self, model: Arrays) -> dict[str, Arrays]:
        return {"sse-c": self._with_frame_as_head(model)} if self.options.sse_c else {}

    def finish(self, model: Arrays, clients: Clients) -> Arrays:
        if not self.options.ga_fr:
            return model
        realigned = with_head(model, realign_global(unnest(HEAD, model), self.options.scale))
        held = clients.class_counts() > 0
        if not held.all():
            # Realignment would blow an untrained row up to full length.
            realigned[OFFSET] = np.where(held, 0, -np.inf).astype(np.float32)
        return realigned

    def personalise(self, local: Local, release: Release) -> None:
        shared = unnest(HEAD, release.trained)
        private = local.private
        if private and self.options.la_fr:
            head = realign_local(shared, private, self.options.la_fr_form)
            local.model.adopt(with_head(release.trained, head))
        elif private:
            head = {name: shared[name] + private[name] for name in private}
            local.model.adopt(with_head(release.trained, head))
        elif self.options.local_heads:  # never in a round, so it is a new client
            train_head(local, NEW_CLIENT_EPOCHS)

    def _with_frame_as_head(self, model: Arrays) -> Arrays:
        frame = self.state[FRAME]
        zeros = {name: np.zeros_like(array) for name, array in unnest(HEAD, model).items()}
        return with_head(model, zeros | {"weight": frame})
