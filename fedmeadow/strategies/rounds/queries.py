"""Forward-only passes over all clients, whose results add up."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from flwr.app import RecordDict

from fedmeadow.common.arrays import Array, Arrays, Shapes, check_arrays, nest
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.privacy.secure_encoding import from_digits
from fedmeadow.common.protocol.codec import decode_query_reply
from fedmeadow.common.protocol.messages import QueryRequest, Request
from fedmeadow.common.sums import ExactSum
from fedmeadow.strategies.contract.part import NEEDS_OUR_CLIENTS, Part
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.coverage import Coverage
from fedmeadow.strategies.rounds.exchange import Attendance, exchange


@dataclass(frozen=True)
class Question:
    part: Part
    name: str
    model: Arrays
    given: Arrays
    expected: Shapes

    @property
    def task(self) -> str:
        return f"{self.part.name}'s query for {self.name}"

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.expected.values())

    def request(self, reply_bytes: int) -> QueryRequest:
        return QueryRequest(
            model=self.model,
            question=self.name,
            parts=parts_to_json([self.part]),
            payloads=nest(f"{self.part.name}/", self.given),
            reply_bytes=reply_bytes,
        )


@dataclass
class Queries:
    context: RoundContext
    names: Mapping[int, str]  # the clients to ask, by node id
    note: Callable[[str], None]
    coverage: Coverage
    # Each client's last accepted round, which names the version of its private state.
    versions: Mapping[str, int] = field(default_factory=dict)
    variant: ModelSpec | None = None  # of the model that is sent, if not the experiment's first

    def about(self, variant: ModelSpec | None, clients: Container[str]) -> "Queries":
        names = {node: name for node, name in self.names.items() if name in clients}
        return replace(self, names=names, variant=variant)

    def clients_of(self, part: Part, variant: ModelSpec | None = None) -> "PartsClients":
        """The clients that will run `variant`, as `part` may question them."""
        if variant is None:
            return PartsClients(self, part)
        able = {name for name in self.names.values() if part.federation.can_run(name, variant)}
        return PartsClients(self.about(variant, able), part)

    def ask(self, request: Request, use: Callable[[str, RecordDict], None]) -> Attendance:
        context, attendance = self.context, Attendance()
        requests = {name: self._addressed(request, name) for name in self.names.values()}
        messages = attendance.address(self.names, requests, context.encoder())
        attendance.collect(exchange(context.grid, messages, context.timeout), use)
        return attendance

    def secure_total(self, question: Question) -> Arrays:
        from fedmeadow.strategies.rounds.secure_sum import secure_sum

        context, request = self.context, question.request(reply_bytes=24 * question.size)
        encoder = context.encoder()

        def content(name: str) -> RecordDict:
            return encoder.encode(self._addressed(request, name))

        digits, attendance = secure_sum(
            context.grid, self.names, content, question.size, context.timeout
        )
        total = from_digits(digits, question.expected)
        self.coverage.require(question.task, attendance, question.part.least_reported)
        try:
            self._check(question, total, attendance.used)
        except ValueError as error:
            raise RunError(
                f"The secure sum for {question.task} is impossible: {error}. It hides which "
                "client caused that."
            ) from None
        return total

    def total(self, question: Question) -> Arrays:
        total = ExactSum()

        def use(name: str, content: RecordDict) -> None:
            answer = decode_query_reply(content).answer
            self._check(question, answer, [name])
            total.add(answer)

        attendance = self.ask(question.request(reply_bytes=8 * question.size), use)
        self.coverage.require(question.task, attendance, question.part.least_reported)
        return total.total()

    @cached_property
    def census(self) -> dict[str, Array]:
        """Each client's training examples of each class, as it announced them."""
        if (federation := self.context.federation) is None:
            raise InputError(NEEDS_OUR_CLIENTS.format("class_counts"))
        known = (name for name in self.names.values() if name in federation.counts)
        return {name: federation.training_counts(name) for name in known}

    @cached_property
    def class_counts(self) -> Array:
        return np.asarray(np.sum(list(self.census.values()), axis=0, dtype=np.float64))

    def _addressed(self, request: Request, client: str) -> Request:
        label = self.variant.label if self.variant else ""
        return replace(request, variant=label, state_version=self.versions.get(client, 0))

    def _check(self, question: Question, answer: Arrays, clients: Iterable[str]) -> None:
        check_arrays(answer, question.expected)
        counts = (array for key, array in answer.items() if key.endswith("counts"))
        if any(((array < 0) | (array >= 2**40)).any() for array in counts):
            raise ValueError("it reports a negative or impossible count")
        if self.context.federation and (names := set(clients)) <= self.census.keys():
            announced = np.stack([self.census[name] for name in names])
            question.part.check_answer(question.name, question.model, answer, announced)


@dataclass(frozen=True)
class PartsClients:
    """`Clients` for one part: its questions reach its own client half."""

    queries: Queries
    part: Part

    def total(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays, secure: bool = False
    ) -> Arrays:
        asked = Question(self.part, question, model, given, expected)
        return self.queries.secure_total(asked) if secure else self.queries.total(asked)

    def class_counts(self) -> Array:
        return self.queries.class_counts

    def census(self) -> Mapping[str, Array]:
        return self.queries.census

    def note(self, text: str) -> None:
        self.queries.note(f"{self.part.name}: {text}")
