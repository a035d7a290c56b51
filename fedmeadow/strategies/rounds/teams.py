"""An evaluation of many simulated clients, in which one of each team answers for all of it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from flwr.app import RecordDict

from fedmeadow.common.arrays import Arrays, Shapes, unnest
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.codec import decode_evaluate_reply, encode_reply
from fedmeadow.common.protocol.messages import EvaluateReply
from fedmeadow.common.protocol.wire import SPLITS
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import BY_DOMAIN
from fedmeadow.common.tasks.team_scores import TeamScores
from fedmeadow.strategies.channel.base import Exchange
from fedmeadow.strategies.channel.participation import MissingAnswersError, Participation
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.evaluation import Evaluation, EvaluationRound


def evaluate_clients(
    context: RoundContext,
    number: int,
    model: Arrays,
    variant: ModelSpec | None,
    final: Decision | None = None,
) -> Evaluation:
    """Carry an `EvaluationRound`, in teams where the clients and the channel allow that."""
    new_round = partial(EvaluationRound, context, number, model, variant, final)
    channels = context.channels
    whole = new_round()
    teams = context.directory.teams(sorted(whole.requests), whole.request.reply_bytes)
    if not teams or channels.run is not channels.plain:
        return channels.run.carry(whole)
    with suppress(MissingAnswersError):
        return channels.plain.carry(TeamRound(context, whole, teams))
    # One client's failure is its team's. Asked one by one, the others give their scores.
    return channels.plain.carry(new_round())


class TeamRound(Exchange[Evaluation]):
    """Gives the `whole` round each client's reply, from one message to the first of each team."""

    needs_everyone = True

    def __init__(
        self, context: RoundContext, whole: EvaluationRound, teams: Sequence[list[str]]
    ) -> None:
        self._task = context.federation.task
        self._meter = context.meter
        self._data_bytes = 0  # of the statistics of all clients so far
        self.title = whole.title
        self._whole = whole
        self._teams: Mapping[str, list[str]] = {team[0]: team for team in teams}
        self.clients = {node: name for node, name in whole.clients.items() if name in self._teams}
        request = whole.request
        self.requests = {
            first: replace(request, team=team, reply_bytes=request.reply_bytes * len(team))
            for first, team in self._teams.items()
        }

    def add_reply(self, client: str, content: RecordDict) -> None:
        sent = decode_evaluate_reply(content).scores
        test, validation = (
            TeamScores.from_arrays(self._task, unnest(f"{split}/", sent)) for split in SPLITS
        )
        self._data_bytes += test.data_bytes + validation.data_bytes
        # A team runs on the simulation's own worker, so its counts are not held to the census.
        scores = zip(self._teams[client], test.by_client(), validation.by_client(), strict=True)
        for member, tested, validated in scores:
            self._whole.include(member, tested, validated, *test.means_of(tested))

    def dense_shapes(self) -> Shapes:
        raise TypeError("a team joins no secure sum")

    def add_total(self, total: Arrays, participation: Participation) -> None:
        raise TypeError("a team joins no secure sum")

    def result(self, participation: Participation) -> Evaluation:
        clients = sorted(self._whole.requests)
        self._meter.count_reply(self._empty_reply(), len(clients), self._data_bytes)
        return self._whole.result(replace(participation, used=clients))

    def _empty_reply(self) -> RecordDict:
        """Return what each client's own reply would have held around its statistics."""
        names = (self._task.scoring.statistic_name, BY_DOMAIN)
        scores = {f"{split}/{name}": np.zeros(0) for split in SPLITS for name in names}
        return encode_reply(EvaluateReply(0, {self._task.scores[0].key: 0, "loss": 0}, scores))
