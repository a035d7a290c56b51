"""The federation as a method sees it, in a finish or a measurement."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from fedmeadow.common.arrays import Array, Arrays, Shapes
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.contract.views import Answers, Combine, Floor
from fedmeadow.strategies.rounds.class_floor import Counted, FlooredQuery
from fedmeadow.strategies.rounds.queries import Queries, Question


class MethodClients:
    """The `Clients` of one part, whose questions reach its own client half.

    With a `variant` of the model, they are the clients that will run it.
    """

    def __init__(self, queries: Queries, part: Part, variant: ModelSpec | None = None) -> None:
        if variant:
            federation = part.federation
            able = {name for name in queries.clients.values() if federation.can_run(name, variant)}
            queries = queries.about(variant, able)
        self._queries = queries
        self._part = part
        self._counted: Counted = {}
        self.variant = variant

    def total(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays, secure: bool = False
    ) -> Arrays:
        """Return the sum of every client's answer, with the noise of a privacy budget."""
        asked = Question(self._part, question, model, given, expected)
        ask = partial(self._queries.total, asked, secure)
        return self._queries.context.budget.total(question, model, given, ask)

    @contextmanager
    def answers(
        self, question: str, model: Arrays, expected: Shapes, given: Arrays
    ) -> Iterator[Answers]:
        """Yield each client's own answer."""
        asked = Question(self._part, question, model, given, expected)
        with self._queries.single_answers(asked) as (answers, participation):
            self._queries.require(asked.title, participation, self._part.declares.least_reported)
            yield answers

    def total_by_class(
        self,
        question: str,
        model: Arrays,
        expected: Shapes,
        given: Arrays,
        floor: Floor,
        combine: Combine | None = None,
    ) -> Arrays:
        """Return the sum of features by class, without the classes that are under the `floor`."""
        asked = Question(self._part, question, model, given, expected)
        return FlooredQuery(self._queries, asked, floor, self._counted).total(combine)

    def size(self) -> int:
        """Return how many clients there are."""
        return len(self._queries.clients)

    def class_counts(self) -> Array:
        """Return all clients' training examples in each cell."""
        return self._queries.training_counts(self._part.name)

    def census(self) -> Mapping[str, Array]:
        """Return each client's training examples in each cell."""
        census = self._queries.context.federation.census
        return census.for_method(self._part.name, self._queries.clients.values())

    def note(self, text: str) -> None:
        """Tell the user, now and in the summary."""
        self._queries.notices.note(f"{self._part.name}: {text}")

    def caveat(self, text: str) -> None:
        """Tell the user of something that changes what the result means."""
        self._queries.notices.caveat(f"{self._part.name}: {text}")
