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
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.notices import UNSENT
from fedmeadow.common.training.fast import plan_data
from fedmeadow.common.training.plan import Plan, Tensors, Trained
from fedmeadow.common.training.step import WholeLoss, batches, set_modes

_ALONE = "Clients train one by one, since {}."


@dataclass(eq=False)
class Trainee:
    """One client's call of the training loop. Each has a model of its own."""

    model: Classifier
    examples: Examples
    plan: Plan
    trained: Trained | None = None  # set if a batch has taken this client


def train_in_batches(trainees: Sequence[Trainee]) -> None:
    """Train together the clients whose steps are alike, and leave the others untrained."""
    for group in _group_alike(trainees):
        if len(group) == 1:
            continue
        try:
            # The largest first: those with a full batch left are then neighbours.
            _Stack(sorted(group, key=lambda trainee: -len(trainee.examples))).train()
        except RuntimeError as error:  # no client's model has changed
            UNSENT.note(_ALONE.format(f"their batch failed: {explain(error).splitlines()[0]}"))


def _group_alike(trainees: Sequence[Trainee]) -> list[list[Trainee]]:
    """Group the clients that can be batched by the code that their steps run."""
    keys: list[object] = []  # they cannot be hashed
    groups: list[list[Trainee]] = []
    for trainee in trainees:
        model = trainee.model
        plan = trainee.plan
        cause = plan_data.obstacle(model, plan)
        if cause:
            UNSENT.note(_ALONE.format(cause))
            continue
        set_modes(model, trainee.examples, plan.settings)
        key = model.spec, plan.settings, plan_data.signature(model, plan)
        if key not in keys:
            keys.append(key)
            groups.append([])
        groups[keys.index(key)].append(trainee)
    return groups


class _Stack:
    """The tensors of clients that train together, each stacked with one row a client."""

    def __init__(self, trainees: list[Trainee]) -> None:
        self._trainees = trainees
        self._first = trainees[0]
        model = self._first.model
        plan = self._first.plan
        self._loss = WholeLoss(model)
        self._groups = plan_data.group_names(model, plan)
        self._originals = [
            {
                **plan_data.named_parameters(trainee.model, trainee.plan),
                **dict(trainee.model.named_buffers()),
            }
            for trainee in trainees
        ]
        self._state = _stacked(self._originals)
        self._tensors = _stacked([plan_data.client_tensors(trainee.plan) for trainee in trainees])
        self._parameters = list(plan_data.named_parameters(model, plan))
        trained = chain(*self._groups) if plan.settings.momentum else ()
        self._momenta = {name: torch.zeros_like(self._state[name]) for name in trained}
        self._reached: set[str] = set()

    def train(self) -> None:
        """Train all clients, and only then write the weights back into their models."""
        device = self._first.examples.device
        settings = self._first.plan.settings
        totals = torch.zeros(len(self._trainees), device=device)
        steps = [0] * len(self._trainees)
        with seeded(self._first.plan.seed, device):
            for rows, inputs, labels in self._batches():
                totals[rows] += self._step(rows, inputs, labels)
                steps[rows] = [count + 1 for count in steps[rows]]
        for row, (trainee, original) in enumerate(
            zip(self._trainees, self._originals, strict=True)
        ):
            with torch.no_grad():
                torch._foreach_copy_(
                    list(original.values()), [self._state[name][row] for name in original]
                )
            for term in plan_data.gradient_terms(trainee.plan):
                term.reached |= self._reached
            trainee.trained = Trained(
                totals[row] / max(steps[row], 1), steps[row], settings.momentum
            )

    def _batches(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each client's batches in their order, stacked with neighbours of the same size."""
        streams = [batches(each.model, each.examples, each.plan) for each in self._trainees]
        for drawn in zip_longest(*streams):
            sizes = [len(batch[1]) if batch else 0 for batch in drawn]  # 0 once a client is done
            start = 0
            for size, neighbours in groupby(sizes):
                rows = slice(start, start + len(list(neighbours)))
                start = rows.stop
                if size:
                    inputs, labels = zip(*drawn[rows], strict=True)
                    yield rows, torch.stack(inputs), torch.stack(labels)

    def _step(self, rows: slice, inputs: Tensor, labels: Tensor) -> Tensor:
        """Make one step for the clients in `rows`, and return the task loss of each."""
        state = {name: stack[rows] for name, stack in self._state.items()}
        tensors = {name: stack[rows] for name, stack in self._tensors.items()}
        leaves = {name: state[name].detach().requires_grad_() for name in chain(*self._groups)}
        losses, task_losses = vmap(self._client_loss, randomness="different")(
            state | leaves, tensors, inputs, labels
        )
        found = torch.autograd.grad(losses.sum(), list(leaves.values()), allow_unused=True)
        gradients = {
            name: gradient
            for name, gradient in zip(leaves, found, strict=True)
            if gradient is not None
        }
        self._reached |= gradients.keys()
        with torch.no_grad():
            for term in plan_data.gradient_terms(plan_data.with_tensors(self._first.plan, tensors)):
                for name in term.tensors.keys() & gradients.keys():
                    change = vmap(term.function)(state[name], term.tensors[name])
                    gradients[name] = gradients[name].add(change, alpha=term.weight)
            self._descend(rows, self._clipped(gradients))
        return task_losses.detach()

    def _client_loss(
        self, state: Tensors, tensors: Tensors, inputs: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return one client's whole loss and task loss. `vmap` hands it a row of each stack."""
        plan = plan_data.with_tensors(self._first.plan, tensors)
        outside_model = self._first.plan.parameters
        weights = {name: tensor for name, tensor in state.items() if name not in outside_model}
        parameters = {name: state[name] for name in self._parameters}
        losses: tuple[Tensor, Tensor] = functional_call(
            self._loss, nest("model.", weights), (plan, parameters, inputs, labels)
        )
        return losses

    def _clipped(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the gradients as `clip_grad_norm_` would leave them for each client and group."""
        clip = self._first.plan.settings.clip
        if not clip:
            return gradients
        for group in self._groups:
            names = [name for name in group if name in gradients]
            if not names:
                continue
            by_client = [gradients[name].reshape(len(gradients[name]), -1) for name in names]
            norms = torch.stack([rows.square().sum(1) for rows in by_client]).sum(0).sqrt()
            scale = (clip / (norms + 1e-6)).clamp(max=1)
            for name in names:
                gradient = gradients[name]
                gradients[name] = gradient * scale.view(-1, *[1] * (gradient.ndim - 1))
        return gradients

    def _descend(self, rows: slice, gradients: dict[str, Tensor]) -> None:
        """Make the step of SGD, with each client's momentum."""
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
