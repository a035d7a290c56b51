"""Forward-only passes over all clients, whose results add up."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from flwr.app import RecordDict

from fedmeadow.common.arrays import Array, Arrays, Layout, Shapes, check_arrays, nest, unnest
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.codec import decode_query_reply
from fedmeadow.common.protocol.messages import Request
from fedmeadow.common.sums import ExactSum
from fedmeadow.strategies.aggregation.spill import Spill
from fedmeadow.strategies.aggregation.summands import ANSWER, HELD
from fedmeadow.strategies.contract.floor import Floor
from fedmeadow.strategies.contract.part import NEEDS_OUR_CLIENTS, Part
from fedmeadow.strategies.contract.views import Combine
from fedmeadow.strategies.rounds.class_exchange import ClassExchange
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.coverage import Coverage
from fedmeadow.strategies.rounds.exchange import Attendance, MissingAnswersError, exchange
from fedmeadow.strategies.rounds.question import Question
from fedmeadow.strategies.rounds.secure_sum import impossible, secure_sum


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

    def without(self, clients: Container[str]) -> "Queries":
        names = {node: name for node, name in self.names.items() if name not in clients}
        return replace(self, names=names)

    def clients_of(self, part: Part, variant: ModelSpec | None = None) -> "PartsClients":
        """The clients that will run `variant`, as `part` may question them."""
        if variant is None:
            return PartsClients(self, part)
        able = {name for name in self.names.values() if part.federation.can_run(name, variant)}
        return PartsClients(self.about(variant, able), part)

    def ask(self, request: Request, use: Callable[[str, RecordDict], None]) -> Attendance:
        context = self.context
        attendance = Attendance()
        requests = {name: self._addressed(request, name) for name in self.names.values()}
        messages = attendance.address(self.names, requests, context.encoder())
        attendance.collect(exchange(context.grid, messages, context.timeout), use)
        return attendance

    def ask_securely(
        self, task: str, request: Request, shapes: Shapes, of_all: bool = False
    ) -> tuple[Arrays, Attendance]:
        requests = {name: self._addressed(request, name) for name in self.names.values()}
        return secure_sum(self.context, task, self.names, requests, shapes, of_all)

    def add_up(
        self, question: Question, secure: bool, of_all: bool = False
    ) -> tuple[Arrays, Attendance]:
        """Return the total, and who is in it. One `of_all` raises MissingAnswersError instead."""
        if secure or self.context.privacy.secure:
            return self._add_up_securely(question, of_all)
        total = ExactSum()
        attendance = self._gather(question, lambda _name, answer: total.add(answer))
        if of_all and attendance.failures:
            raise MissingAnswersError(attendance.failures)
        return total.total(), attendance

    def total(self, question: Question, secure: bool = False) -> Arrays:
        total, attendance = self.add_up(question, secure)
        self.coverage.require(question.task, attendance, question.part.declares.least_reported)
        return total

    @contextmanager
    def spill(self, question: Question) -> Iterator[tuple[Spill, Attendance]]:
        """Yield each client's own answer, and who gave one."""
        if self.context.privacy.secure:
            raise InputError(f"{question.task} reads single answers, which privacy.secure hides.")
        zeros = {name: np.zeros(shape) for name, shape in question.expected.items()}
        with closing(Spill(zeros, Layout(), self.context.scratch)) as spill:
            yield spill, self._gather(question, spill.add)

    @contextmanager
    def answers(self, question: Question) -> Iterator[Spill]:
        with self.spill(question) as (answers, attendance):
            self.coverage.require(question.task, attendance, question.part.declares.least_reported)
            yield answers

    @cached_property
    def census(self) -> dict[str, Array]:
        """Each client's training examples of each class, if it announced them."""
        federation = self.context.federation
        if federation is None:
            raise InputError(NEEDS_OUR_CLIENTS.format("class_counts"))
        known = (name for name in self.names.values() if name in federation.counts)
        return {name: federation.training_counts(name) for name in known}

    @cached_property
    def class_counts(self) -> Array:
        federation = self.context.federation
        if federation and federation.hidden:
            return federation.class_counts("train").astype(np.float64)
        return np.asarray(np.sum(list(self.census.values()), axis=0, dtype=np.float64))

    def _add_up_securely(self, question: Question, of_all: bool) -> tuple[Arrays, Attendance]:
        shapes = nest(ANSWER, question.expected)
        federation = self.context.federation
        if federation and self.context.privacy.pools_counts:
            shapes[HELD] = (len(federation.spec.cells),)
        sums, attendance = self.ask_securely(question.task, question.request(), shapes, of_all)
        total = unnest(ANSWER, sums)
        attendance.held = sums.get(HELD)
        try:
            self._check(question, total, attendance.used, attendance.held)
        except ValueError as error:
            raise impossible(question.task, error) from None
        return total, attendance

    def _gather(self, question: Question, add: Callable[[str, Arrays], None]) -> Attendance:
        def use(name: str, content: RecordDict) -> None:
            answer = decode_query_reply(content).answer
            self._check(question, answer, [name])
            add(name, answer)

        return self.ask(question.request(), use)

    def _addressed(self, request: Request, client: str) -> Request:
        label = self.variant.label if self.variant else ""
        return replace(request, variant=label, state_version=self.versions.get(client, 0))

    def _check(
        self,
        question: Question,
        answer: Arrays,
        clients: Collection[str],
        held: Array | None = None,
    ) -> None:
        """`held` are these clients' counts together, where they announced none."""
        check_arrays(answer, question.expected)
        counts = (array for key, array in answer.items() if key.endswith("counts"))
        if any(((array < 0) | (array >= 2**40)).any() for array in counts):
            raise ValueError("it reports a negative or impossible count")
        if held is not None:
            announced = np.pad(held[None], ((0, len(clients) - 1), (0, 0)))
            question.part.check_answer(question.name, question.model, answer, announced)
        elif self.context.federation and (names := set(clients)) <= self.census.keys():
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
        ask = partial(self.queries.total, asked, secure)
        spending = self.queries.context.spending
        return spending.total(question, model, given, ask) if spending else ask()

    def answers(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays
    ) -> AbstractContextManager[Spill]:
        return self.queries.answers(Question(self.part, question, model, given, expected))

    def total_by_class(
        self,
        question: str,
        model: Arrays,
        expected: Shapes,
        given: Arrays,
        floor: Floor,
        combine: Combine | None = None,
    ) -> Arrays:
        queries = self.queries
        asked = Question(self.part, question, model, given, expected)
        by_class = ClassExchange(
            asked,
            floor,
            self.part.federation,
            queries.names,
            queries,
            queries.coverage,
            queries.note,
        )
        return by_class.total(combine)

    def size(self) -> int:
        return len(self.queries.names)

    def class_counts(self) -> Array:
        return self.queries.class_counts

    def census(self) -> Mapping[str, Array]:
        if self.queries.context.privacy.hides_clients:
            raise InputError(
                f"'{self.part.name}' reads each client's counts of classes, which [privacy] hides."
            )
        return self.queries.census

    def note(self, text: str) -> None:
        self.queries.note(f"{self.part.name}: {text}")
