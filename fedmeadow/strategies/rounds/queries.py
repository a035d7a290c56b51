"""A method's questions to the clients, outside training. The answers add up."""

import math
from collections.abc import Container, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, Layout, Shapes, nest
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.notices import Notices
from fedmeadow.common.privacy.census import HELD
from fedmeadow.common.privacy.secure_encoding import WIDE
from fedmeadow.common.protocol.messages import QueryRequest, Request
from fedmeadow.strategies.aggregation.spill import Spill
from fedmeadow.strategies.channel.base import ArraySum
from fedmeadow.strategies.channel.clients import Names
from fedmeadow.strategies.channel.participation import Participation
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.coverage import Coverage

R = TypeVar("R", bound=Request)


@dataclass(frozen=True)
class Question:
    """What a method asks of its own client half.

    Attributes:
        given: What the clients get beside the model.
        expected: The shapes of an answer.
    """

    part: Part
    name: str
    model: Arrays
    given: Arrays
    expected: Shapes

    @property
    def title(self) -> str:
        """What messages call it."""
        return f"{self.part.name}'s query for {self.name}"


@dataclass(frozen=True)
class Queries:
    """Some clients, ready to be asked about one model.

    Attributes:
        clients: Those to ask.
        coverage: What follows if some of them do not answer.
        versions: Each client's last accepted round, which names the version of its private state.
        variant: That of the model which is sent, if it is not the experiment's first.
    """

    context: RoundContext
    clients: Names
    notices: Notices
    coverage: Coverage
    versions: Mapping[str, int] = field(default_factory=dict)
    variant: ModelSpec | None = None

    def about(self, variant: ModelSpec | None, names: Container[str]) -> "Queries":
        """Return it for this variant of the model, and for only these clients."""
        clients = {node: name for node, name in self.clients.items() if name in names}
        return replace(self, clients=clients, variant=variant)

    def without(self, names: Container[str]) -> "Queries":
        """Return it for all but these clients."""
        clients = {node: name for node, name in self.clients.items() if name not in names}
        return replace(self, clients=clients)

    def addressed(self, request: R, client: str) -> R:
        """Return a request as this client gets it."""
        label = self.variant.label if self.variant else ""
        return replace(request, variant=label, state_version=self.versions.get(client, 0))

    def add_up(
        self, question: Question, masked: bool, needs_everyone: bool = False
    ) -> tuple[Arrays, Participation]:
        """Return the total and who is in it. If `masked`, it is a secure sum in any run."""
        query = MethodQuery(self, question)
        query.needs_everyone = needs_everyone
        channels = self.context.channels
        return (channels.masked if masked else channels.run).carry(query)

    def total(self, question: Question, masked: bool = False) -> Arrays:
        """Return the total, if `coverage` allows for whoever is missing from it."""
        total, participation = self.add_up(question, masked)
        self.coverage.require(question.title, participation, question.part.declares.least_reported)
        return total

    @contextmanager
    def single_answers(self, question: Question) -> Iterator[tuple[Spill, Participation]]:
        """Yield each client's own answer, and who gave one."""
        channel = self.context.channels.run
        channel.check_shows_replies(question.title)
        zeros = {name: np.zeros(shape) for name, shape in question.expected.items()}
        with closing(Spill(zeros, Layout(), self.context.scratch)) as answers:
            _, participation = channel.carry(_SpilledQuery(self, question, answers))
            yield answers, participation

    def training_counts(self, method: str) -> Array:
        """Return these clients' training examples in each cell, for a method that needs them."""
        census = self.context.federation.census
        census.check_is_taken(method)
        return census.held_by(self.clients.values(), "train").astype(np.float64)


class MethodQuery(ArraySum):
    """One question of a method. The method checks each answer, or their secure sum."""

    def __init__(self, queries: Queries, question: Question) -> None:
        request = QueryRequest(
            model=question.model,
            question=question.name,
            parts=parts_to_json([question.part]),
            payloads=nest(f"{question.part.name}/", question.given),
            reply_bytes=8 * sum(map(math.prod, question.expected.values())),
        )
        super().__init__(question.title, queries.clients, request, question.expected)
        self._queries = queries
        self._question = question
        self._census = queries.context.federation.census
        self._summed = Participation()

    @classmethod
    def dense_name(cls, name: str) -> str:
        """Return a name that no method's array shares with what travels beside it."""
        return f"{WIDE}answer/{name}"

    def request(self, client: str) -> Request:
        return self._queries.addressed(super().request(client), client)

    def dense_shapes(self) -> Shapes:
        return super().dense_shapes() | self._census.beside_answers()

    def add_total(self, total: Arrays, participation: Participation) -> None:
        participation.held = total.get(HELD)
        self._summed = participation
        super().add_total(total, participation)

    def check(self, answer: Arrays, client: str | None) -> None:
        counts = (array for key, array in answer.items() if key.endswith("counts"))
        if any(((array < 0) | (array >= 2**40)).any() for array in counts):
            raise ValueError("it reports a negative or impossible count")
        announced = self._announced(self._summed.used if client is None else [client])
        if announced is not None:
            question = self._question
            question.part.check_answer(question.name, question.model, answer, announced)

    def _announced(self, clients: list[str]) -> Array | None:
        """Return a row of training counts a client. Of a secure total, the first row has all."""
        held = self._summed.held
        if held is not None:
            return np.pad(held[None], ((0, len(clients) - 1), (0, 0)))
        rows = list(self._census.announced(clients).values())
        return np.stack(rows) if len(rows) == len(clients) else None


class _SpilledQuery(MethodQuery):
    """It keeps each answer on disk, in place of adding them."""

    def __init__(self, queries: Queries, question: Question, answers: Spill) -> None:
        super().__init__(queries, question)
        self._answers = answers

    def _keep(self, answer: Arrays, client: str | None) -> None:
        assert client is not None
        self._answers.add(client, answer)
