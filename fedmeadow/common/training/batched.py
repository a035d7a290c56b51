"""Many clients' steps as one, through `vmap`. Each client keeps its own weights and momentum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, zip_longest

import torch
from torch import Tensor
from torch.func import functional_call, vmap

from fedmeadow.common.arrays import nest
from fedmeadow.common.device import seeded
from fedmeadow.common.errors import explain
from fedmeadow.common.inputs.examples import Examples
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.training import plan_data
from fedmeadow.common.training.loop import batches, set_modes, train
from fedmeadow.common.training.plan import Plan, Tensors, Trained
from fedmeadow.common.training.remarks import remark
from fedmeadow.common.training.step import WholeLoss

_ALONE = "Clients train one by one, since {}."


@dataclass(eq=False)
class Trainee:
    """One client's call of the training loop. Each has a model of its own."""

    model: Classifier
    examples: Examples
    plan: Plan
    trained: Trained | None = None

    def result(self) -> Trained:
        """If no batch has taken this client, it trains now."""
        return self.trained or train(self.model, self.examples, self.plan)


def train_in_batches(trainees: Sequence[Trainee]) -> None:
    alike: list[tuple[object, list[Trainee]]] = []
    for one in trainees:
        cause = plan_data.obstacle(one.model, one.plan)
        if isinstance(one.examples.inputs, dict):
            cause = "an example is several tensors"
        if cause:
            remark(_ALONE.format(cause))
            continue
        set_modes(one.model, one.examples, one.plan.settings)
        key = one.model.spec, one.plan.settings, plan_data.signature(one.model, one.plan)
        group = next((own for known, own in alike if known == key), None)
        if group is None:
            group = []
            alike.append((key, group))
        group.append(one)
    for group in (group for _, group in alike if len(group) > 1):
        try:
            # The largest first: those with a full batch left are then neighbours.
            _Stack(sorted(group, key=lambda one: -len(one.examples))).train()
        except RuntimeError as error:  # no client's model has changed
            remark(_ALONE.format(f"their batch failed: {explain(error).splitlines()[0]}"))


class _Stack:
    """Every tensor of the clients, with one row a client."""

    def __init__(self, trainees: list[Trainee]) -> None:
        self._trainees = trainees
        self._first = trainees[0]
        model = self._first.model
        plan = self._first.plan
        self._loss = WholeLoss(model)
        self._groups = plan_data.group_names(model, plan)
        self._own = [
            {**plan_data.named_parameters(one.model, one.plan), **dict(one.model.named_buffers())}
            for one in trainees
        ]
        self._state = _stacked(self._own)
        self._tensors = _stacked([plan_data.client_tensors(one.plan) for one in trainees])
        self._parameters = list(plan_data.named_parameters(model, plan))
        trained = chain(*self._groups) if plan.settings.momentum else ()
        self._momenta = {name: torch.zeros_like(self._state[name]) for name in trained}
        self._reached: set[str] = set()

    def train(self) -> None:
        device = self._first.examples.device
        settings = self._first.plan.settings
        totals = torch.zeros(len(self._trainees), device=device)
        steps = [0] * len(self._trainees)
        with seeded(self._first.plan.seed, device):
            for rows, inputs, labels in self._batches():
                totals[rows] += self._step(rows, inputs, labels)
                steps[rows] = [count + 1 for count in steps[rows]]
        for row, (one, own) in enumerate(zip(self._trainees, self._own, strict=True)):
            with torch.no_grad():
                torch._foreach_copy_(list(own.values()), [self._state[name][row] for name in own])
            for term in plan_data.gradient_terms(one.plan):
                term.reached |= self._reached
            one.trained = Trained(totals[row] / max(steps[row], 1), steps[row], settings.momentum)

    def _batches(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each client's own batches, in their order. Neighbours of one size go together."""
        streams = [batches(one.model, one.examples, one.plan) for one in self._trainees]
        for drawn in zip_longest(*streams):
            for size, run in groupby(enumerate(drawn), lambda one: one[1] and len(one[1][1])):
                rows, pairs = zip(*run, strict=True)
                if size:
                    inputs, labels = map(torch.stack, zip(*pairs, strict=True))
                    yield slice(rows[0], rows[-1] + 1), inputs, labels

    def _step(self, rows: slice, inputs: Tensor, labels: Tensor) -> Tensor:
        state = {name: stack[rows] for name, stack in self._state.items()}
        tensors = {name: stack[rows] for name, stack in self._tensors.items()}
        leaves = {name: state[name].detach().requires_grad_() for name in chain(*self._groups)}
        losses, task = vmap(self._one_loss, randomness="different")(
            state | leaves, tensors, inputs, labels
        )
        found = torch.autograd.grad(losses.sum(), list(leaves.values()), allow_unused=True)
        gradients = {name: one for name, one in zip(leaves, found, strict=True) if one is not None}
        self._reached |= gradients.keys()
        with torch.no_grad():
            for term in plan_data.gradient_terms(plan_data.with_tensors(self._first.plan, tensors)):
                for name in term.tensors.keys() & gradients.keys():
                    change = vmap(term.function)(state[name], term.tensors[name])
                    gradients[name] = gradients[name].add(change, alpha=term.weight)
            self._descend(rows, self._clipped(gradients))
        losses_of_task: Tensor = task.detach()
        return losses_of_task

    def _one_loss(self, state: Tensors, tensors: Tensors, *batch: Tensor) -> tuple[Tensor, Tensor]:
        plan = self._first.plan
        of_model = nest("model.", {k: v for k, v in state.items() if k not in plan.parameters})
        own = plan_data.with_tensors(plan, tensors), {k: state[k] for k in self._parameters}
        losses: tuple[Tensor, Tensor] = functional_call(self._loss, of_model, (*own, *batch))
        return losses

    def _clipped(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """As `clip_grad_norm_`, for each client and group."""
        clip = self._first.plan.settings.clip
        for group in self._groups if clip else ():
            own = {name: gradients[name] for name in group if name in gradients}
            if own:
                squares = [one.reshape(len(one), -1).square().sum(1) for one in own.values()]
                scale = (clip / (torch.stack(squares).sum(0).sqrt() + 1e-6)).clamp(max=1)
                gradients |= {k: g * scale.view(-1, *[1] * (g.ndim - 1)) for k, g in own.items()}
        return gradients

    def _descend(self, rows: slice, gradients: dict[str, Tensor]) -> None:
        settings = self._first.plan.settings
        moves = list(gradients.values())
        weights = [self._state[name][rows] for name in gradients]
        if settings.weight_decay:
            moves = list(torch._foreach_add(moves, weights, alpha=settings.weight_decay))
        if settings.momentum:
            momenta = [self._momenta[name][rows] for name in gradients]
            torch._foreach_mul_(momenta, settings.momentum)
            torch._foreach_add_(momenta, moves)
            moves = momenta
        torch._foreach_add_(weights, moves, alpha=-settings.lr)


def _stacked(rows: Sequence[Tensors]) -> dict[str, Tensor]:
    return {name: torch.stack([row[name].detach() for row in rows]) for name in rows[0]}
