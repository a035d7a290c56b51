"""Takes the description of a cohort, in four totals. The run's channel decides what else shows."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import numpy as np
from flwr.serverapp import Grid
from pydantic import BaseModel

from fedmeadow.common.arrays import Arrays, Shapes
from fedmeadow.common.cohort import questions
from fedmeadow.common.cohort.figures import Account, Cohort, account_shapes
from fedmeadow.common.cohort.outline import NAME, Outline, make_outline
from fedmeadow.common.config.privacy_table import FLOOR, Privacy
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError, RunError, explain
from fedmeadow.common.notices import Notices, Severity
from fedmeadow.common.privacy.set_union import MOST_WORDS, UnionTable
from fedmeadow.common.protocol.codec import RequestEncoder
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.common.text import list_failures
from fedmeadow.server.cohort.findings import (
    absent_or_unlike,
    differing_in_secret,
    never_varying,
    unlike_declared,
)
from fedmeadow.server.events import Report, note_event
from fedmeadow.server.grids.packing import PackingGrid
from fedmeadow.server.job import Job
from fedmeadow.server.roll_call import roll_call
from fedmeadow.strategies.channel.base import ArraySum, Channel
from fedmeadow.strategies.channel.participation import MissingAnswersError, TooFewRepliesError
from fedmeadow.strategies.privacy.secure_sum import Channels

COHORT = "cohort"  # the key of the result, in the last event


class CohortSum(ArraySum):
    """A total of every site. On the plain channel it also keeps each site's own `answers`."""

    needs_everyone = True

    def __init__(
        self, clients: PackingGrid, question: str, given: BaseModel | None, expected: Shapes
    ) -> None:
        names = clients.client_names()
        size = 8 * sum(int(np.prod(shape)) for shape in expected.values())
        request = replace(questions.request_for(question, given), reply_bytes=size)
        super().__init__(question, names, dict.fromkeys(names.values(), request), expected)
        self.answers: dict[str, Arrays] = {}

    def _keep(self, answer: Arrays, client: str | None) -> None:
        super()._keep(answer, client)
        if client is not None:
            self.answers[client] = answer


def survey(grid: Grid, job: Job, report: Report) -> None:
    """Describe the cohort on a Grid, and report it as an event. Nothing is stored here."""
    with TemporaryDirectory() as scratch:
        clients = roll_call(
            grid,
            job.experiment,
            Path(scratch),
            job.out.name,
            lambda text: report(note_event(text)),
            decide=_without_idle_masks,
            members=job.members,
            describes=True,
        )
        # A simulation's notes on its data may count or quote single rows, so no file has them.
        for text in Notices(clients.roster.notices).texts(Severity.NOTE):
            report(note_event(text))
        cohort = _describe(clients)
    report(note_event("The sites have answered.") | {COHORT: cohort.model_dump(mode="json")})
    clients.dismiss()


def _without_idle_masks(experiment: Experiment, roster: Roster) -> Experiment:
    """Simulated data that names no sites is one cohort, whose figures are the total already."""
    is_whole = len(roster.samples) == 1 and not roster.has_sites
    return experiment.changed(privacy=Privacy()) if is_whole else experiment


def _describe(clients: PackingGrid) -> Cohort:
    outline = _agree_on_outline(clients)
    total, answers = _ask(clients, questions.FIGURES, outline, account_shapes(outline))
    overall = Account.from_arrays(total, outline)
    if not overall.size.sites:
        raise InputError(
            f"No site has enough patients to be described. It takes {2 * FLOOR}, beside those "
            "that are held out, or twice a site's own --min-count."
        )
    whole = Cohort(
        noun=clients.roster.model.modality.noun,
        outline=outline,
        overall=overall,
        is_secure=clients.setup.experiment.privacy.secure,
    )
    sites = {name: Account.from_arrays(answers[name], outline) for name in sorted(answers)}
    cohort = whole.model_copy(update={"sites": sites})
    data = clients.setup.experiment.data
    disagreements = [
        *absent_or_unlike(cohort),
        *never_varying(cohort, data),
        *Notices(clients.roster.notices).texts(Severity.CAVEAT),
        *unlike_declared(cohort, data),
    ]
    # The sites compare themselves with the total where the server cannot. Real ones keep it too.
    compare_themselves = whole.is_secure and clients.roster.has_sites
    if compare_themselves or clients.federation().real:
        shapes: Shapes = {"differs": (len(outline.variables),)}
        total, _ = _ask(clients, questions.DIFFERENCES, whole, shapes)
        if compare_themselves:
            disagreements += differing_in_secret(cohort, total["differs"])
    return cohort.model_copy(update={"disagreements": disagreements})


def _agree_on_outline(clients: PackingGrid) -> Outline:
    total, _ = _ask(clients, questions.NAME_LENGTHS, None, {"lengths": (MOST_WORDS,)})
    try:
        table = UnionTable.holding(total["lengths"], salt=uuid4().hex)
        total, _ = _ask(clients, questions.NAMES, table, {"names": table.shape})
        holders = table.decode(total["names"])
        names = {NAME.validate_json(text): sites for text, sites in holders.items()}
        return make_outline(names, clients.setup.experiment.data.dropped)
    except ValueError as error:
        raise RunError(f"The sites' columns cannot be listed: {explain(error)}") from None


def _ask(
    clients: PackingGrid, question: str, given: BaseModel | None, expected: Shapes
) -> tuple[Arrays, dict[str, Arrays]]:
    """Return the total of the answers, and each site's own if the channel shows that."""
    exchange = CohortSum(clients, question, given, expected)
    plain = Channel(clients, lambda: RequestEncoder(FrozenArrays()), clients.deadline)
    channel = Channels.of(plain, clients.federation(), quorum=1.0).run
    try:
        total, _ = channel.carry(exchange)
    except MissingAnswersError as error:
        raise TooFewRepliesError(
            f"A description needs every site. {list_failures(error.failures)}."
        ) from None
    return total, exchange.answers
