"""Forward-only passes over all clients, whose results add up."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp import Grid

from fedmeadow.common.arrays import Array, Arrays, Shapes, check_arrays, nest
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.privacy.secure_encoding import from_digits
from fedmeadow.common.protocol import wire
from fedmeadow.common.sums import ExactSum
from fedmeadow.strategies.contract.part import NEEDS_OUR_CLIENTS, Part
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.rounds.coverage import Coverage
from fedmeadow.strategies.rounds.exchange import Attendance, exchange, federation_info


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


@dataclass
class Queries:
    grid: Grid
    names: Mapping[int, str]
    timeout: float | None
    note: Callable[[str], None]
    coverage: Coverage
    # Each client's last accepted round, which names the version of its private state.
    versions: Mapping[str, int] = field(default_factory=dict)
    spec: ModelSpec | None = None  # of the model that is sent, if not the experiment's first

    def about(self, spec: ModelSpec | None, clients: Container[str]) -> "Queries":
        names = {node: name for node, name in self.names.items() if name in clients}
        return replace(self, names=names, spec=spec)

    def ask(
        self,
        kind: str,
        request: Callable[[str], RecordDict],
        use: Callable[[str, RecordDict], None],
    ) -> Attendance:
        attendance = Attendance()
        messages = [
            attendance.address(n, name, request(name), kind) for n, name in self.names.items()
        ]
        attendance.collect(exchange(self.grid, messages, self.timeout), use)
        return attendance

    def secure_total(self, question: Question) -> Arrays:
        from fedmeadow.strategies.rounds.secure_sum import secure_sum

        request = self._asking(question, 24 * question.size)
        digits, attendance = secure_sum(self.grid, self.names, request, question.size, self.timeout)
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
            answer = wire.from_record(content.array_records[wire.EXTRAS])
            self._check(question, answer, [name])
            total.add(answer)

        attendance = self.ask(wire.ASK, self._asking(question, 8 * question.size), use)
        self.coverage.require(question.task, attendance, question.part.least_reported)
        return total.total()

    @cached_property
    def census(self) -> dict[str, Array]:
        """Each client's training examples of each class, as it announced them."""
        if (federation := federation_info(self.grid)) is None:
            raise InputError(NEEDS_OUR_CLIENTS.format("class_counts"))
        known = (name for name in self.names.values() if name in federation.counts)
        return {name: federation.training_counts(name) for name in known}

    @cached_property
    def class_counts(self) -> Array:
        return np.asarray(np.sum(list(self.census.values()), axis=0, dtype=np.float64))

    def requests(
        self, model: Arrays, extras: Arrays, config: Mapping[str, str | int]
    ) -> Callable[[str], RecordDict]:
        shared = {wire.ARRAYS: wire.to_record(model), wire.EXTRAS: wire.to_record(extras)}
        common = {**config, wire.MODEL: self.spec.label} if self.spec else config

        def request(name: str) -> RecordDict:
            own = ConfigRecord({**common, wire.STATE_VERSION: self.versions.get(name, 0)})
            return RecordDict({**shared, wire.CONFIG: own})

        return request

    def _asking(self, question: Question, reply_bytes: int) -> Callable[[str], RecordDict]:
        config: dict[str, str | int] = {
            wire.PARTS: parts_to_json([question.part]),
            wire.QUESTION: question.name,
            wire.REPLY_BYTES: reply_bytes,
        }
        return self.requests(question.model, nest(f"{question.part.name}/", question.given), config)

    def _check(self, question: Question, answer: Arrays, clients: Iterable[str]) -> None:
        check_arrays(answer, question.expected)
        counts = (array for key, array in answer.items() if key.endswith("counts"))
        if any(((array < 0) | (array >= 2**40)).any() for array in counts):
            raise ValueError("it reports a negative or impossible count")
        if federation_info(self.grid) and (names := set(clients)) <= self.census.keys():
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
