"""Questions about one model's outputs, put to the same clients until the last is answered."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from flwr.app import RecordDict

from fedmeadow.common.arrays import Array, Arrays, Shapes, check_arrays, nest, unnest
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import decode_evaluate_reply
from fedmeadow.common.protocol.messages import EvaluateRequest
from fedmeadow.common.scores import questions
from fedmeadow.common.scores.counts import check_counts
from fedmeadow.common.scores.decision import Decision
from fedmeadow.common.sums import ExactSum
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.rounds.coverage import require_classes
from fedmeadow.strategies.rounds.exchange import Attendance
from fedmeadow.strategies.rounds.queries import Queries

T = TypeVar("T")


class MissingAnswersError(Exception):
    """A later answer builds on the earlier ones, so it is of no use without everyone's."""

    def __init__(self, failures: Mapping[str, str]) -> None:
        self.failures = dict(failures)


@dataclass(frozen=True)
class Panel:
    queries: Queries
    model: Arrays
    variant: ModelSpec | None
    decision: Decision
    members: Collection[str]

    @property
    def federation(self) -> FederationInfo:
        assert self.queries.context.federation is not None
        return self.queries.context.federation

    @property
    def classes(self) -> int:
        return len(self.federation.spec.classes)

    @property
    def splits(self) -> list[str]:
        """Those in which the members have examples."""
        return [split for split in wire.SPLITS if self.counts(split).any()]

    def counts(self, split: str) -> Array:
        return self.federation.class_counts(split, self.members)

    def ask(self, question: str, given: Mapping[str, Arrays]) -> dict[str, Arrays]:
        """Dealt clients share their groups and their node's data, so one answers for them all."""
        federation, total, payloads, expected = self.federation, ExactSum(), Arrays(), Shapes()
        for split, own in given.items():
            payloads |= nest(f"{split}/", own)
            expected |= nest(f"{split}/", questions.answer_shapes(question, own))
        for_all = not federation.has_sites
        request = EvaluateRequest(
            model=self.model,
            payloads=payloads,
            reply_bytes=8 * sum(map(math.prod, expected.values())),
            decision=self.decision.model_dump_json(),
            step=question,
            for_all=for_all,
            left_out=sorted(federation.counts.keys() - set(self.members)) if for_all else [],
        )

        def use(client: str, content: RecordDict) -> None:
            check_arrays(sums := decode_evaluate_reply(content).scores, expected)
            if question != questions.LIKELIHOOD and any((a < 0).any() for a in sums.values()):
                raise ValueError("it reports a negative count")
            for split in given if question == questions.COUNT else ():
                tested = federation.class_counts(split, self.members if for_all else [client])
                check_counts(unnest(f"{split}/", sums), tested)
            total.add(sums)

        asked = {min(self.members)} if for_all else set(self.members)
        attendance = self.queries.about(self.variant, asked).ask(request, use)
        if failures := attendance.failures:
            raise MissingAnswersError(failures)
        summed = total.total()
        return {split: unnest(f"{split}/", summed) for split in given}

    def consult(
        self, task: str, split: str, work: Callable[["Panel"], T]
    ) -> tuple[T, dict[str, str]]:
        """The result of `work`, and who is missing from it. It starts again without those."""
        panel, missing = self, dict[str, str]()
        while True:
            try:
                return work(panel), missing
            except MissingAnswersError as error:
                missing |= error.failures
            left = [name for name in self.members if name not in missing]
            attendance = Attendance(dict(enumerate(self.members)), left, missing)
            attendance.require(task, self.queries.context.quorum)
            require_classes(self.federation, task, attendance, split)
            panel = replace(self, members=left)
