"""Forward-only passes over all clients, whose results add up."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp import Grid

from fedmeadow.common import wire
from fedmeadow.common.arrays import Array, Arrays, Shapes, check_arrays, nest
from fedmeadow.common.digits import from_digits
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.sums import ExactSum
from fedmeadow.common.text import list_failures
from fedmeadow.strategies.exchange import Attendance, NamedGrid, exchange
from fedmeadow.strategies.part import Part
from fedmeadow.strategies.registry import parts_to_json


@dataclass
class Queries:
    grid: Grid
    names: Mapping[int, str]
    timeout: float | None
    note: Callable[[str], None]
    # Each client's last accepted round, which names the version of its private state.
    versions: Mapping[str, int] = field(default_factory=dict)
    spec: ModelSpec | None = None  # of the model that is sent, if not the experiment's first

    def about(self, spec: ModelSpec | None, clients: Container[str]) -> "Queries":
        names = {node: name for node, name in self.names.items() if name in clients}
        return replace(self, names=names, spec=spec)

    def ask(
        self,
        kind: str,
        task: str,
        model: Arrays,
        extras: Arrays,
        config: Mapping[str, str | int],
        use: Callable[[str, RecordDict], None],
    ) -> None:
        """Ask everyone. Whoever fails is named, and the result covers the rest."""
        request, attendance = self._requests(model, extras, config), Attendance()
        messages = [
            attendance.address(n, name, request(name), kind) for n, name in self.names.items()
        ]
        attendance.collect(exchange(self.grid, messages, self.timeout), use)
        attendance.require(task)
        self._name_the_missing(task, attendance.failures)

    def secure_total(
        self,
        task: str,
        model: Arrays,
        extras: Arrays,
        config: Mapping[str, str | int],
        expected: Shapes,
    ) -> Arrays:
        from fedmeadow.strategies.secure_sum import secure_sum

        size = sum(math.prod(shape) for shape in expected.values())
        request = self._requests(model, extras, {**config, wire.REPLY_BYTES: 24 * size})
        digits, failures = secure_sum(self.grid, self.names, request, size, self.timeout)
        self._name_the_missing(task, failures)
        return from_digits(digits, expected)

    def total(
        self,
        task: str,
        model: Arrays,
        extras: Arrays,
        config: Mapping[str, str | int],
        expected: Shapes,
    ) -> Arrays:
        total = ExactSum()

        def use(_name: str, content: RecordDict) -> None:
            total.add(_checked(content, expected))

        size = 8 * sum(math.prod(shape) for shape in expected.values())
        self.ask(wire.ASK, task, model, extras, {**config, wire.REPLY_BYTES: size}, use)
        return total.total()

    @cached_property
    def census(self) -> dict[str, Array]:
        """Each client's training examples of each class."""
        assert isinstance(self.grid, NamedGrid)
        classes, counts = len(self.grid.scene().spec.classes), {}

        def use(name: str, content: RecordDict) -> None:
            counts[name] = _checked(content, {"counts": (classes,)})["counts"].round()

        self.ask(wire.CENSUS, "the count of classes", {}, {}, {wire.REPLY_BYTES: 8 * classes}, use)
        return counts

    @cached_property
    def class_counts(self) -> Array:
        return np.asarray(np.sum(list(self.census.values()), axis=0, dtype=np.float64))

    def _requests(
        self, model: Arrays, extras: Arrays, config: Mapping[str, str | int]
    ) -> Callable[[str], RecordDict]:
        shared = {wire.ARRAYS: wire.to_record(model), wire.EXTRAS: wire.to_record(extras)}
        common = {**config, wire.MODEL: self.spec.label} if self.spec else config

        def request(name: str) -> RecordDict:
            own = ConfigRecord({**common, wire.STATE_VERSION: self.versions.get(name, 0)})
            return RecordDict({**shared, wire.CONFIG: own})

        return request

    def _name_the_missing(self, task: str, failures: Mapping[str, str]) -> None:
        if failures:
            self.note(
                f"{len(self.names) - len(failures)} of {len(self.names)} clients answered {task}. "
                f"{list_failures(failures)}."
            )


@dataclass(frozen=True)
class PartsClients:
    """`Clients` for one part: its questions reach its own client half."""

    queries: Queries
    part: Part

    def total(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays, secure: bool = False
    ) -> Arrays:
        name = self.part.name
        config = {wire.PARTS: parts_to_json([self.part]), wire.QUESTION: question}
        task = f"{name}'s query for {question}"
        extras = nest(f"{name}/", given)
        if secure:
            return self.queries.secure_total(task, model, extras, config, expected)
        return self.queries.total(task, model, extras, config, expected)

    def class_counts(self) -> Array:
        return self.queries.class_counts

    def census(self) -> Mapping[str, Array]:
        return self.queries.census

    def note(self, text: str) -> None:
        self.queries.note(f"{self.part.name}: {text}")


def _checked(content: RecordDict, expected: Shapes) -> Arrays:
    answer = wire.from_record(content.array_records[wire.EXTRAS])
    check_arrays(answer, expected)
    counts = (array for key, array in answer.items() if key.endswith("counts"))
    if any(((array < 0) | (array >= 2**40)).any() for array in counts):
        raise ValueError("it reports a negative or impossible count")
    return answer
