"""A method's question to the clients, and the ways in which their answers reach the server."""

import math
from collections.abc import Container
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from fedmeadow.common.arrays import Arrays, Shapes, nest
from fedmeadow.common.protocol.messages import QueryRequest
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Answers
from fedmeadow.strategies.registry import parts_to_json
from fedmeadow.strategies.rounds.exchange import Attendance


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

    def request(self) -> QueryRequest:
        return QueryRequest(
            model=self.model,
            question=self.name,
            parts=parts_to_json([self.part]),
            payloads=nest(f"{self.part.name}/", self.given),
            reply_bytes=8 * self.size,
        )


class Asker(Protocol):
    """It puts a question to its clients, and leaves it to the caller to judge who is missing."""

    def without(self, clients: Container[str]) -> "Asker":
        """Return one that does not ask these clients."""

    def add_up(
        self, question: Question, secure: bool, of_all: bool = False
    ) -> tuple[Arrays, Attendance]:
        """Return the total, and who is in it. One `of_all` raises MissingAnswersError instead."""

    def spill(self, question: Question) -> AbstractContextManager[tuple[Answers, Attendance]]:
        """Yield each client's own answer, and who gave one."""
