"""The method `creff`."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.arrays import Array, Arrays, Shapes, nest, unnest, without
from fedmeadow.common.config.settings import Train
from fedmeadow.common.config.table import Table
from fedmeadow.common.device import seeded
from fedmeadow.common.models.classifier import (
    HEAD,
    OFFSET,
    POWER,
    Classifier,
    to_arrays,
    to_tensors,
)
from fedmeadow.common.models.examples import Examples, take
from fedmeadow.common.seeds import derive_seed
from fedmeadow.common.training.loop import train
from fedmeadow.common.training.plan import Plan, Trained
from fedmeadow.strategies.components.heads.class_floor import (
    check_class_sizes,
    class_sizes,
    reported_classes,
)
from fedmeadow.strategies.components.heads.head_tools import linear_head
from fedmeadow.strategies.contract.declaration import Declaration
from fedmeadow.strategies.contract.part import Part, overrides
from fedmeadow.strategies.contract.roles import SubModelPolicy
from fedmeadow.strategies.contract.views import CLASS_SIZES, Clients, Floor, Local, Proceed, Round

_BATCHES = 10
_BATCH_SIZE = 32


def head_gradient(head: dict[str, Tensor], features: Tensor, label: int) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy gradient of a linear head's weight and bias, on one class."""
    logits = F.linear(features, head["weight"], head["bias"])
    errors = logits.softmax(1) - torch.eye(logits.shape[1], device=logits.device)[label]
    return errors.T @ features / len(features), errors.mean(0)


class CReFF(Part):
    """CReFF (Shang et al., 2022): retrain the head on features that give the clients' gradients."""

    name = "creff"
    declares = Declaration(
        why_not_private="it sends statistics of each class without noise; 'lda' has a private form",
        sends_by_class=True,
        fits_head=True,
        balances=True,
    )

    class Options(Table):
        features: int = Field(100, ge=1)
        """Learned features a class."""
        matching_steps: int = Field(100, ge=1)
        """The steps a round that match the features' gradients to the clients'."""
        matching_lr: float = Field(0.1, gt=0)
        """The learning rate of those steps."""
        epochs: int = Field(300, ge=1)
        """The epochs of retraining the head, in every round."""
        lr: float = Field(0.01, gt=0)
        """The learning rate of retraining."""
        min_count: int = Field(0, ge=0)
        """As `ccvr.min-count`."""

    options: Options

    def objects_to(self, other: Part) -> str | None:
        if isinstance(other, SubModelPolicy):
            return "it learns the features of one model, and each width has its own"
        if overrides(other, "make_reducer"):
            return "a class's gradient comes from its few holders, whom a robust rule would outvote"
        return None

    def begin(self, model: Arrays) -> Arrays:
        classes, width = linear_head(self.name, model)["weight"].shape
        with seeded(self.seed):
            features = torch.randn(classes, self.options.features, width)
            head = nn.Linear(width, classes)
        self.state = to_arrays({"features": features}) | nest(HEAD, to_arrays(head.state_dict()))
        return model

    def payload(self) -> Arrays:
        return self._head | self._floor.at_each_client()

    def expects(self, model: Arrays) -> Shapes:
        classes, _, width = self.state["features"].shape
        return {"weight": (classes, classes, width), "bias": (classes, classes), "held": (classes,)}

    def train(self, local: Local, proceed: Proceed) -> Trained:
        head = to_tensors(local.received, local.examples.device)
        weight = head["weight"].new_zeros(local.classes, *head["weight"].shape)
        bias = head["bias"].new_zeros(local.classes, *head["bias"].shape)
        held = torch.zeros(local.classes)
        for label in reported_classes(local, local.examples):
            held[label] = 1
            weight[label], bias[label] = head_gradient(head, _draw_features(local, label), label)
        local.sent.update(to_arrays({"weight": weight, "bias": bias, "held": held}))
        return proceed()

    def refine(self, model: Arrays, round_: Round) -> Arrays:
        features = self._match(round_.totals)
        options = self.options
        classes, count, width = features.shape
        seed = derive_seed(self.seed, round_.number)
        with seeded(seed):
            head = nn.Linear(width, classes)
        examples = Examples(features.flatten(0, 1), torch.arange(classes).repeat_interleave(count))
        settings = Train(epochs=options.epochs, batch_size=32, lr=options.lr, momentum=0.0)
        plan = Plan(settings.changed(precision="fp32"), seed)
        train(Classifier.on_features(head), examples, plan)
        self.state = to_arrays({"features": features}) | nest(HEAD, to_arrays(head.state_dict()))
        return model

    def answer(self, question: str, local: Local) -> Arrays:
        return class_sizes(local, local.examples)

    def check_answer(self, question: str, model: Arrays, answer: Arrays, announced: Array) -> None:
        check_class_sizes(answer, announced)

    def finish(self, model: Arrays, clients: Clients) -> Arrays:
        finished = without((HEAD, POWER, OFFSET), model) | nest(HEAD, self._head)
        floor = self._floor
        if not floor.of_sites and floor.min_count <= 1:
            return finished
        shapes: Shapes = dict.fromkeys(("counts", "groups"), (len(self.state["features"]),))
        reported = clients.total_by_class(CLASS_SIZES, model, shapes, {}, floor)["counts"] > 0
        if reported.sum() < 2:
            clients.note("fewer than two classes were reported, so the model is kept as trained.")
            return model
        if not reported.all():  # the features of the others are still those of the random start
            finished[OFFSET] = np.where(reported, 0, -np.inf).astype(np.float32)
        return finished

    @property
    def _head(self) -> Arrays:
        return unnest(HEAD, self.state)

    @property
    def _floor(self) -> Floor:
        """The floor, which applies at each site, since the gradients travel with its update."""
        of_sites = self._federation is not None and self._federation.has_sites
        return Floor(min_count=self.options.min_count, of_sites=of_sites, single_answers=True)

    def _match(self, totals: Arrays) -> Tensor:
        """Return the synthetic features, moved so that their gradients match the clients'.

        Cosines ignore scale, so the clients' summed gradients serve as their mean.
        """
        head = to_tensors(self._head)
        real = [torch.tensor(totals[name], dtype=torch.float32) for name in ("weight", "bias")]
        features = torch.tensor(self.state["features"], requires_grad=True)
        for _ in range(self.options.matching_steps):
            loss = 0 * features.sum()
            by_class = features.unbind()
            for label in np.flatnonzero(totals["held"]).tolist():
                ours = head_gradient(head, by_class[label], label)
                for our_part, real_part in zip(ours, real, strict=True):
                    loss = (
                        loss + (1 - F.cosine_similarity(our_part, real_part[label], dim=-1)).sum()
                    )
            features.data -= self.options.matching_lr * torch.autograd.grad(loss, features)[0]
        return features.detach()


def _draw_features(local: Local, label: int) -> Tensor:
    """Return the features of ten random batches of one class, under the model as received."""
    generator = torch.Generator().manual_seed(derive_seed(local.plan.seed, "creff", label))
    rows = (local.examples.labels == label).nonzero().flatten()
    model = local.model
    draws = (torch.randperm(len(rows), generator=generator)[:_BATCH_SIZE] for _ in range(_BATCHES))
    picks = rows[torch.cat(list(draws)).to(rows.device)]
    if local.plan.augment:
        kind = model.inputs
        policy = local.plan.augmentation
        choices = kind.draw_augmentation(policy, len(picks), generator).to(rows.device)
        return model.extract(kind.augment(policy, take(local.examples.inputs, picks), choices))
    distinct, repeats = picks.unique(return_inverse=True)
    return model.features_of(local.examples[distinct])[repeats]
