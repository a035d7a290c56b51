"""What the hooks of a `Part` are given: a client, a round, the federation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.errors import InputError
from fedmeadow.common.inputs.examples import Examples
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.training.plan import Plan, Trained
from fedmeadow.strategies.contract.floor import Floor
from fedmeadow.strategies.contract.sub_model import SubModel


@dataclass(frozen=True)
class Local:
    """A client, as one part sees it."""

    model: Classifier
    examples: Examples  # the training examples
    plan: Plan  # shared by all parts
    classes: int
    received: Arrays = field(default_factory=dict)  # from this part's server half
    sent: Arrays = field(default_factory=dict)  # to it
    private: Arrays = field(default_factory=dict)  # kept on the client's disk, never sent
    reported: dict[str, float] = field(default_factory=dict)  # the server's `Update.metrics`
    # A site's own limit on the groups of a class whose features it reports in this reply.
    fewest_groups: int = 1

    def class_counts(self) -> Tensor:
        return count_classes(self.examples.labels, self.classes)


def count_classes(labels: Tensor, classes: int) -> Tensor:
    """As `bincount`, which would wait for the device."""
    counts = torch.zeros(classes, device=labels.device)
    return counts.index_add_(0, labels, counts.new_ones(len(labels)))


@dataclass(frozen=True)
class Release:
    """What a client has to make its personal model from."""

    model: Arrays  # the released global model
    trained: Arrays  # the model before any finish
    pooled_counts: Array  # all clients' training examples of each class
    has_global_head: bool
    balanced: bool  # whether the released logits favour no class for being frequent


@dataclass(frozen=True)
class Update:
    """What a client said of its training."""

    name: str
    samples: int
    metrics: dict[str, float]

    def number(self, key: str, least: float = 0.0) -> float:
        """A reported number. Raising ValueError for a bad one, in `check`, drops the reply."""
        if key not in self.metrics:
            raise ValueError(f"it reports no '{key}'")
        if not least <= self.metrics[key] < 1e30:
            raise ValueError(f"it reports {key} = {self.metrics[key]}")
        return self.metrics[key]


class HiddenUpdate(Update):
    """Under `privacy.secure`, the server knows of a client only that it is in the sum."""

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "name", name)

    def __getattr__(self, field: str) -> Any:
        if field in ("samples", "metrics"):
            raise InputError(
                f"A method reads one client's `{field}`, which privacy.secure hides. "
                "`Round.summed` has the cohort's."
            )
        raise AttributeError(field)


@dataclass(frozen=True)
class Summed:
    """What a secure sum tells of a cohort's updates together."""

    samples: int
    weight: float
    metrics: dict[str, float]  # the training loss and the steps, averaged over the examples


class Cohort(Protocol):
    """A round's updates, to be read one tensor at a time."""

    @property
    def names(self) -> list[str]:
        """The trainable arrays."""

    def deltas(self, name: str) -> Iterator[Array]:
        """Each client's delta of one array, flat and in float64, in `Round.updates` order."""

    def returned(self, client: str) -> Arrays:
        """The trainable arrays and the statistics, as one client left them."""


@dataclass(frozen=True)
class Round:
    number: int
    population: int  # all clients, whether or not they took part
    updates: list[Update]  # in name order
    totals: Arrays  # the sum of what this part's client halves sent
    log: dict[str, Any] = field(default_factory=dict)  # goes into the round's line of metrics
    sub_models: Mapping[str, SubModel] = field(default_factory=dict)  # by client, if any
    # With `reads_models`: the replies, and what each client's half of this part sent.
    cohort: Cohort | None = None
    sent: Mapping[str, Arrays] = field(default_factory=dict)
    summed: Summed | None = None  # under `privacy.secure`, where `updates` have only their names


class Answers(Protocol):
    def deltas(self, name: str, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Each client's entries of one flat array, as deltas from zero, in name order."""


Combine = Callable[[Answers], Arrays]  # it makes a total of them, as a robust rule does


class Clients(Protocol):
    """The federation, as a finish sees it."""

    def total(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays, secure: bool = False
    ) -> Arrays:
        """The sum of every client's `answer`. If `secure`, the server sees no single one."""

    def answers(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays
    ) -> AbstractContextManager[Answers]:
        """Each client's own `answer`. `privacy.secure` refuses this."""

    def total_by_class(
        self,
        question: str,
        model: Arrays,
        expected: Shapes,
        given: Arrays,
        floor: Floor,
        combine: Combine | None = None,
    ) -> Arrays:
        """As `total`, for answers with features and `counts` by class, which `floor` protects."""

    def size(self) -> int:
        """How many clients there are."""

    def class_counts(self) -> Array:
        """All clients' training examples of each class."""

    def census(self) -> Mapping[str, Array]:
        """The same, by client. `privacy.secure` refuses this."""

    def note(self, text: str) -> None:
        """Tell the user, now and in the summary."""


@dataclass(frozen=True)
class Outcome:
    """The run's own model, to be measured."""

    trained: Arrays  # before any finish
    released: Arrays
    serve: Callable[[Arrays], Arrays]  # makes any round's global model ready to predict
    census: Mapping[str, Array]  # of all clients, also those that cannot run this model


Proceed = Callable[[], Trained]
