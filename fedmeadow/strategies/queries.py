"""Forward-only passes over all clients, whose results add up."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp import Grid

from fedmeadow.common import wire
from fedmeadow.common.arrays import Array, Arrays, Shapes, check_arrays, nest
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
        shared = {wire.ARRAYS: wire.to_record(model), wire.EXTRAS: wire.to_record(extras)}
        if self.spec:
            config = {**config, wire.MODEL: self.spec.label}
        attendance = Attendance()
        messages = []
        for node, name in self.names.items():
            own = ConfigRecord({**config, wire.STATE_VERSION: self.versions.get(name, 0)})
            content = RecordDict({**shared, wire.CONFIG: own})
            messages.append(attendance.address(node, name, content, kind))
        attendance.collect(exchange(self.grid, messages, self.timeout), use)
        attendance.require_any(task)
        if attendance.failures:
            self.note(
                f"{len(attendance.used)} of {len(self.names)} clients answered {task}. "
                f"{list_failures(attendance.failures)}."
            )

    def total(
        self,
        kind: str,
        task: str,
        model: Arrays,
        extras: Arrays,
        config: Mapping[str, str | int],
        expected: Shapes,
    ) -> Arrays:
        total = ExactSum()

        def use(_name: str, content: RecordDict) -> None:
            answer = wire.from_record(content.array_records[wire.EXTRAS])
            check_arrays(answer, expected)
            if any((array < 0).any() for key, array in answer.items() if key.endswith("counts")):
                raise ValueError("it reports a negative count")
            total.add(answer)

        size = 8 * sum(math.prod(shape) for shape in expected.values())
        self.ask(kind, task, model, extras, {**config, wire.REPLY_BYTES: size}, use)
        return total.total()

    @cached_property
    def class_counts(self) -> Array:
        assert isinstance(self.grid, NamedGrid)
        expected: Shapes = {"counts": (len(self.grid.scene().spec.classes),)}
        return self.total(wire.CENSUS, "the count of classes", {}, {}, {}, expected)["counts"]


@dataclass(frozen=True)
class PartsClients:
    """`Clients` for one part: its questions reach its own client half."""

    queries: Queries
    part: Part

    def total(self, question: str, model: Arrays, expected: Shapes, given: Arrays) -> Arrays:
        name = self.part.name
        config = {wire.PARTS: parts_to_json([self.part]), wire.QUESTION: question}
        task = f"{name}'s query for {question}"
        return self.queries.total(wire.ASK, task, model, nest(f"{name}/", given), config, expected)

    def class_counts(self) -> Array:
        return self.queries.class_counts

    def note(self, text: str) -> None:
        self.queries.note(f"{self.part.name}: {text}")
