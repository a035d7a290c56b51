"""What the hooks of a `Part` are given and return: a client, a round, the federation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.config.privacy_table import FLOOR, Secure
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.contribution import Contribution
from fedmeadow.common.training.plan import Plan, Trained
from fedmeadow.strategies.contract.sub_model import SubModel

# The question that comes before the statistics. Its answer has `counts` and `groups` by class.
CLASS_SIZES = "class sizes"
# What the server adds to a question: two limits for each client, and the classes that it asks for.
MIN_COUNT = "min-count"
MIN_GROUPS = "min-groups"
CLASSES = "classes"


@dataclass(frozen=True)
class Local:
    """A client, as one part sees it.

    Attributes:
        model: The model that the client received, with its `backbone` and its `head`.
        examples: The client's training examples, with their `labels`.
        plan: What to train, and on which loss. All parts share it.
        classes: The number of the head's outputs.
        received: The arrays from this part's server half.
        sent: The arrays for that half, which gets their sum as `Round.totals`.
        private: The arrays that stay on the client's disk. They need `keeps_state`.
        reported: The numbers that the server reads as `Update.metrics`, and whose means it logs.
        fewest_groups: A site's own limit on the groups of a class whose features it reports.
    """

    model: Classifier
    examples: Examples
    plan: Plan
    classes: int
    received: Arrays = field(default_factory=dict)
    sent: Arrays = field(default_factory=dict)
    private: Arrays = field(default_factory=dict)
    reported: dict[str, float] = field(default_factory=dict)
    fewest_groups: int = 1

    def class_counts(self) -> Tensor:
        """Return the client's training examples of each class."""
        return count_classes(self.examples.labels, self.classes)


def count_classes(labels: Tensor, classes: int) -> Tensor:
    """Return how often each class occurs. Unlike `bincount`, this never waits for the device."""
    counts = torch.zeros(classes, device=labels.device)
    return counts.index_add_(0, labels, counts.new_ones(len(labels)))


@dataclass(frozen=True)
class Release:
    """What a client has to make its personal model from.

    Attributes:
        model: The released global model.
        trained: The global model before any finish.
        pooled_counts: All clients' training examples of each class.
        has_global_head: Whether the released model has a head that was trained or fitted.
        balanced: Whether the released logits favour no class for being frequent.
    """

    model: Arrays
    trained: Arrays
    pooled_counts: Array
    has_global_head: bool
    balanced: bool


@dataclass(frozen=True)
class Update:
    """What a client said of its training.

    Attributes:
        name: The client's name.
        samples: The number of its training examples.
        metrics: Its training loss and steps, and what methods have put in `Local.reported`.
    """

    name: str
    samples: float
    metrics: dict[str, float]

    def number(self, key: str, least: float = 0.0) -> float:
        """Return a reported number, once it is checked.

        Args:
            key: Its name in `metrics`.
            least: The lowest value that it may have.

        Raises:
            ValueError: If it is missing, too low or not finite. In `check` that drops the reply.
        """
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

    samples: float
    weight: float
    metrics: dict[str, float]  # the training loss and the steps, averaged over the examples


class Cohort(Protocol):
    """A round's updates, to be read one tensor at a time."""

    @property
    def shapes(self) -> Shapes:
        """The shape of each array."""

    @property
    def names(self) -> list[str]:
        """The names of the trainable arrays."""

    @property
    def clients(self) -> list[str]:
        """The names of the clients, in `Round.updates` order."""

    def deltas(self, name: str, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Yield each client's delta of one array, flat and in float64, in `Round.updates` order.

        Args:
            name: One of `names`.
            start: The first entry to read.
            stop: The entry after the last one to read, or None for the array's end.
        """

    def delta(self, client: str, name: str) -> Array:
        """Return a new array with one client's delta, flat and in float64. Any thread may ask.

        Args:
            client: One of `clients`.
            name: One of `names`.
        """

    def squares(self, client: str) -> list[float]:
        """Return the squared norm of one client's delta, for each of `names`.

        Args:
            client: One of `clients`.
        """

    def returned(self, client: str) -> Arrays:
        """Return the trainable arrays and the statistics, as one client left them.

        Args:
            client: That client's name.
        """


@dataclass(frozen=True)
class Round:
    """One round, as the server half of one part sees it.

    Attributes:
        number: The round's number, from 1.
        population: The number of all clients, whether or not they took part.
        updates: The reports of those that did, in name order.
        totals: The sum of what this part's client halves sent.
        log: What is put here goes into the round's line of metrics.jsonl.
        sub_models: Each client's sub-model, if clients train such.
        cohort: The clients' models, for a part that declares `reads_models`.
        sent: For such a part, what each client's half sent.
        summed: The cohort's totals under `privacy.secure`, where `updates` have only their names.
    """

    number: int
    population: int
    updates: list[Update]
    totals: Arrays
    log: dict[str, Any] = field(default_factory=dict)
    sub_models: Mapping[str, SubModel] = field(default_factory=dict)
    cohort: Cohort | None = None
    sent: Mapping[str, Arrays] = field(default_factory=dict)
    summed: Summed | None = None


@dataclass(frozen=True)
class Reduction:
    """What a reducer makes of a round's contributions.

    Attributes:
        delta: The cohort's delta of every array that the contributions' deltas name.
        statistics: The cohort's total of each statistic.
        distances: How far each client's delta lies from the cohort's, if that was measured.
    """

    delta: Arrays
    statistics: Arrays = field(default_factory=dict)
    distances: dict[str, float] = field(default_factory=dict)


class Reducer:
    """What combines one round's contributions. Their order of arrival must not change it."""

    def add(self, contribution: Contribution) -> None:
        """Take one client's contribution.

        Args:
            contribution: It has passed the server's checks.

        Raises:
            ValueError: To drop the reply. Nothing of it may then be kept.
        """
        raise NotImplementedError

    def result(self) -> Reduction:
        """Return the cohort's delta and totals. It is called once, after one `add` or more."""
        raise NotImplementedError

    def close(self) -> None:
        """Free what the reducer holds. It is called however the round ends."""


@dataclass(frozen=True)
class Floor:
    """What the experiment asks of the exchanges that sum features by class."""

    secure: Secure = "auto"
    min_count: int = 0  # of a class at each client; 0 if the experiment leaves it open
    of_sites: bool = False  # whether the clients are the data's own sites, real or simulated
    single_answers: bool = False  # whether the server must read what each client sends
    repeated: bool = False  # whether the run takes another total of the same features

    @property
    def least_at_each_client(self) -> int:
        """The smallest class in an answer that no sum hides. Dealt clients need no floor."""
        return self.min_count or (FLOOR if self.of_sites else 1)

    def at_each_client(self) -> Arrays:
        """Return the limit for such answers: in groups at a site, and otherwise in examples."""
        return {MIN_GROUPS if self.of_sites else MIN_COUNT: np.array(self.least_at_each_client)}

    def in_a_sum(self, classes: Array) -> Arrays:
        """Return the limits for answers that a secure sum hides. `classes` is a mask."""
        return {MIN_GROUPS: np.array(self.min_count), CLASSES: classes.astype(np.uint8)}


class Answers(Protocol):
    """The clients' single answers to a question, to be read one array at a time."""

    def deltas(self, name: str, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Yield each client's entries of one flat array, as deltas from zero, in name order."""


Combine = Callable[[Answers], Arrays]  # it makes a total of them, as a robust rule does


class Clients(Protocol):
    """The federation, as a finish sees it.

    Attributes:
        variant: The sub-model that is being finished, or None for the whole global model.
    """

    variant: ModelSpec | None

    def total(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays, secure: bool = False
    ) -> Arrays:
        """Return the sum of every client's `answer`.

        Args:
            question: The name under which `answer` is asked.
            model: What each client loads as `local.model`.
            expected: The shape of each array of an answer.
            given: What each client gets as `local.received`.
            secure: Whether to take a secure sum, so that the server sees no single answer.
        """

    def answers(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays
    ) -> AbstractContextManager[Answers]:
        """Return each client's own `answer`. `privacy.secure` refuses this."""

    def total_by_class(
        self,
        question: str,
        model: Arrays,
        expected: Shapes,
        given: Arrays,
        floor: Floor,
        combine: Combine | None = None,
    ) -> Arrays:
        """Return the `total` of answers with features and `counts` by class, under a `floor`."""

    def size(self) -> int:
        """Return the number of clients."""

    def class_counts(self) -> Array:
        """Return all clients' training examples of each class."""

    def census(self) -> Mapping[str, Array]:
        """Return each client's training examples of each class. `privacy.secure` refuses this."""

    def note(self, text: str) -> None:
        """Tell the user something, now and in the summary.

        Args:
            text: A whole sentence.
        """

    def caveat(self, text: str) -> None:
        """Tell the user of something that changes what the result means.

        Args:
            text: A whole sentence.
        """


@dataclass(frozen=True)
class Outcome:
    """The run's own model, to be measured."""

    trained: Arrays  # before any finish
    released: Arrays
    serve: Callable[[Arrays], Arrays]  # makes any round's global model ready to predict
    census: Mapping[str, Array]  # of all clients, also those that cannot run this model


Proceed = Callable[[], Trained]
