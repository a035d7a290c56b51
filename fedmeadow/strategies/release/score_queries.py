"""Questions about one model's outputs, put to the same clients until the last is answered."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from flwr.app import RecordDict

from fedmeadow.common.arrays import Array, Arrays, Shapes, check_arrays, nest, unnest
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import decode_evaluate_reply
from fedmeadow.common.protocol.messages import EvaluateRequest
from fedmeadow.common.sums import ExactSum
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.strategies.aggregation.summands import step_name
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.rounds.coverage import require_classes
from fedmeadow.strategies.rounds.evaluation import Evaluation, score_model
from fedmeadow.strategies.rounds.exchange import Attendance, MissingAnswersError
from fedmeadow.strategies.rounds.queries import Queries
from fedmeadow.strategies.rounds.secure_sum import impossible

T = TypeVar("T")


@dataclass(frozen=True)
class Panel:
    queries: Queries
    model: Arrays
    variant: ModelSpec | None
    decision: Decision
    scored: Evaluation  # of that model; the clients that it covers are the members

    @property
    def federation(self) -> FederationInfo:
        assert self.queries.context.federation is not None
        return self.queries.context.federation

    @property
    def splits(self) -> list[str]:
        """Those in which the members have examples."""
        return [split for split in wire.SPLITS if self.counts(split).any()]

    @property
    def members(self) -> list[str]:
        return sorted(self.scored.by_client)

    def counts(self, split: str) -> Array:
        return self.scored.counts(split) if self.members else np.zeros(0)

    def ask(self, question: str, given: Mapping[str, Arrays]) -> dict[str, Arrays]:
        """Dealt clients share their groups and their node's data, so one answers for them all."""
        federation = self.federation
        scoring = federation.task.scoring
        total = ExactSum()
        payloads = Arrays()
        expected = Shapes()
        for split, own in given.items():
            payloads |= nest(f"{split}/", own)
            expected |= nest(f"{split}/", scoring.answer_shapes(question, own))
        for_all = not federation.has_sites
        everyone = {*federation.limits, *federation.idle}
        request = EvaluateRequest(
            model=self.model,
            payloads=payloads,
            reply_bytes=8 * sum(map(math.prod, expected.values())),
            decision=self.decision.model_dump_json(),
            step=question,
            for_all=for_all,
            left_out=sorted(everyone - set(self.members)) if for_all else [],
        )

        def add(sums: Arrays, client: str | None) -> None:
            check_arrays(sums, expected)
            for split in given:
                counts = self.scored.counts(split, client)
                scoring.check_answer(question, unnest(f"{split}/", sums), counts)
            total.add(sums)

        def use(client: str, content: RecordDict) -> None:
            add(decode_evaluate_reply(content).scores, None if for_all else client)

        queries = self.queries.about(
            self.variant, {min(self.members)} if for_all else set(self.members)
        )
        if self.scored.summed and not for_all:
            shapes = {step_name(name): shape for name, shape in expected.items()}
            task = "the scores"
            sums, _ = queries.ask_securely(task, request, shapes, of_all=True)
            try:
                add({name: sums[step_name(name)] for name in expected}, None)
            except ValueError as error:
                raise impossible(task, error) from None
        elif failures := queries.ask(request, use).failures:
            raise MissingAnswersError(failures)
        summed = total.total()
        return {split: unnest(f"{split}/", summed) for split in given}

    def consult(
        self, task: str, split: str, work: Callable[["Panel"], T]
    ) -> tuple[T, dict[str, str]]:
        """The result of `work`, and who is missing from it. It starts again without those."""
        panel = self
        missing = dict[str, str]()
        while True:
            try:
                return work(panel), missing
            except MissingAnswersError as error:
                panel = panel._without(error.failures)
                causes = missing | panel.scored.missing | error.failures
            missing = {
                name: causes[name] for name in self.members if name not in panel.scored.by_client
            }
            attendance = Attendance(dict(enumerate(self.members)), panel.members, missing)
            attendance.require(task, self.queries.context.quorum)
            attendance.held = panel.counts(split)
            require_classes(self.federation, task, attendance, split)

    def _without(self, lost: Mapping[str, str]) -> "Panel":
        if not self.scored.summed:
            return replace(self, scored=self.scored.without(lost))
        context = self.queries.context
        left_out = self.scored.missing | dict(lost)
        final = self.decision if self.scored.final else None
        return replace(
            self, scored=score_model(context, 0, self.model, self.variant, final, left_out)
        )
