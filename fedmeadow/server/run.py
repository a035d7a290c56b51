"""One run on a Grid: drive the loop, and keep the run folder true after every round."""

from collections.abc import Collection
from functools import partial
from typing import Any

from flwr.serverapp import Grid
from pydantic import ValidationError

from fedmeadow.common.arrays import nest, unnest
from fedmeadow.common.device import using_threads
from fedmeadow.common.errors import InputError, RunError, explain
from fedmeadow.common.federation.proxy import check_proxy, proxy_digest
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.models.pretrained import with_preprocessing
from fedmeadow.common.notices import Notice, Notices
from fedmeadow.common.privacy.ledger import SIMULATION, run_in
from fedmeadow.common.privacy.split_key import store_split_key
from fedmeadow.common.site_names import folder_name
from fedmeadow.common.tasks.summary import Selected, Summary
from fedmeadow.server.auto import decide
from fedmeadow.server.events import Report, note_event, notice_event
from fedmeadow.server.grids.real_sites import SiteGrid
from fedmeadow.server.job import Job, check_data, load_checkpoint, planned_rounds, stored_experiment
from fedmeadow.server.privacy.disclosures import private_caveats, private_notes
from fedmeadow.server.resizing import resizing_caveats
from fedmeadow.server.roll_call import roll_call
from fedmeadow.server.selection import Selection, check_evaluation
from fedmeadow.server.sites.register import Membership
from fedmeadow.server.start import starting_model
from fedmeadow.server.store import earlier_release
from fedmeadow.server.store.checkpoint import Best, Checkpoint
from fedmeadow.server.store.ledger import Ledger
from fedmeadow.server.store.metrics_log import describe_lost, line_checksum
from fedmeadow.server.store.provenance import (
    WEIGHTS,
    Provenance,
    blend,
    changed,
    code_digests,
    weights_digest,
)
from fedmeadow.server.store.status_file import StatusBoard, Watch
from fedmeadow.server.summary.caveats import EARLIER_ENCODING, missed_rounds, never_trained
from fedmeadow.server.summary.release import store_release
from fedmeadow.server.summary.score_warnings import first_caveats, run_warnings
from fedmeadow.server.summary.summary_file import blank_summary, record_stop
from fedmeadow.server.summary.undelivered import deliver_late
from fedmeadow.server.tracking.mlflow_log import also_to_mlflow
from fedmeadow.server.tracking.round_lines import ScoreEvents, logged_scores, metrics_line
from fedmeadow.server.tracking.tensorboard import also_to_tensorboard
from fedmeadow.strategies.aggregation import outliers
from fedmeadow.strategies.aggregation.aggregator import can_sum_on_node
from fedmeadow.strategies.channel.participation import TooFewRepliesError
from fedmeadow.strategies.privacy.server_budget import ServerBudget, server_budget
from fedmeadow.strategies.registry import make_parts
from fedmeadow.strategies.release.ending import end_run
from fedmeadow.strategies.rounds.context import RoundContext, ServerState, compose
from fedmeadow.strategies.rounds.engine import Engine, RoundResult
from fedmeadow.strategies.rounds.evaluation import Evaluation
from fedmeadow.strategies.rounds.sampling import Sampling


def execute(grid: Grid, job: Job, report: Report) -> None:
    folder = job.folder
    summary = None
    with folder.locked(), using_threads(job.experiment.train.threads):
        if job.restores:
            earlier_release.restore_release(folder)
            text = f"The run is back at its release of round {job.experiment.rounds}."
            report({"event": "note", "text": text})
            job = job.model_copy(update={"rewinds": False})
        if not job.resume:
            folder.check_unused()  # again: another run may have come first
        elif (summary := job.completed_summary()) and not summary.undelivered:
            return
        with StatusBoard(folder.status, job.experiment, report).beating() as board:
            run = _deliver(grid, job, board, summary) if summary else _complete(grid, job, board)
    if run:
        run.clients.dismiss()


def _complete(grid: Grid, job: Job, board: StatusBoard) -> "_Run":
    task = ""
    try:
        with also_to_tensorboard(job, board.report) as first, also_to_mlflow(job, first) as logged:
            run = _Run(grid, job, logged, board.watch)
            task = run.federation.task.name
            run.complete()
    except KeyboardInterrupt:
        record_stop(job, "interrupted", task=task)
        raise
    except Exception as error:
        record_stop(job, "failed", explain(error), task)
        raise
    return run


def _deliver(grid: Grid, job: Job, board: StatusBoard, summary: Summary) -> "_Run | None":
    """The run stays completed whoever comes, so one site is quorum enough."""
    if not job.folder.checkpoint.exists():
        raise InputError(f"The models cannot be delivered without {job.folder.checkpoint}.")
    alone = job.experiment.changed(faults=job.experiment.faults.changed(quorum=0.0))
    job = job.model_copy(update={"experiment": alone})
    try:
        run = _Run(grid, job, board.report, board.watch, summary.undelivered)
    except TooFewRepliesError as error:
        board.report({"event": "note", "text": str(error)})
        return None
    deliver_late(run.engine.queries(run.restore()), run.roster, job.folder, summary)
    return run


def _released_round(job: Job) -> int:
    """Return the rounds of the release that this run is to replace, or 0 if there is none."""
    released = job.folder.released()
    if not (released.model.exists() or released.completed_summary()):
        return 0
    return stored_experiment(released).rounds


class _Run:
    def __init__(
        self, grid: Grid, job: Job, report: Report, watch: Watch, awaited: Collection[str] = ()
    ) -> None:
        self.folder = job.folder
        self.report = report
        self.resumed = resumed = load_checkpoint(job)
        self.ledger = resumed.ledger if resumed and resumed.ledger else Ledger()
        self.notices = self.ledger.notices(self._keep)
        self.log: list[int] = []  # the checksums of the lines of metrics
        asked = job.experiment if resumed else with_preprocessing(job.experiment)
        check_proxy(asked.distill.proxy)  # now, not after every site has joined
        modality_named(asked.data.kind).settings.check_start(asked.model)  # likewise
        try:
            earlier = (
                Membership.model_validate(resumed.sites) if resumed and resumed.sites else None
            )
        except ValidationError:
            raise InputError(f"The checkpoint {job.folder.checkpoint} is damaged.") from None
        if not earlier:  # real sites have keys of their own
            store_split_key(asked, job.folder.path, job.folder.checkpoint.parent)
        self.as_0_3 = resumed is not None and resumed.encodes_as_0_3
        self.clients = roll_call(
            grid,
            asked,
            job.folder.clients,
            job.out.name,
            self.tell,
            earlier,
            awaited,
            partial(decide, explain=self.note, unset=job.unset),
            job.members,
            watch,
            run_in(job.folder.checkpoint.parent),
            self.as_0_3,
            resumed.units if resumed else None,
        )
        self.roster = self.clients.roster
        self.federation = self.clients.federation()
        asked = self.federation.experiment
        self.experiment = asked.settled(self.roster.model.image_size, self.roster.precision)
        self.parts = compose(make_parts(asked.method, asked.options), asked.seed)
        self.budget = self._budget()
        self.released_round = _released_round(job) if resumed else 0
        context = RoundContext(
            self.parts,
            self.clients,
            Sampling(
                fraction_train=asked.train.fraction,
                fraction_evaluate=float(self.federation.shares_scores),
                seed=asked.seed,
                takes_turns=self.budget.is_limited,
            ),
            timeout=self.clients.deadline,
            quorum=asked.faults.quorum,
            scratch=job.folder.checkpoint.parent,
            omit_frozen=True,
            # With a deadline each client travels alone, as every real site does.
            sum_on_node=can_sum_on_node(self.parts) and not self.clients.deadline,
            budget=self.budget,
            released_round=self.released_round,
        )
        self.engine = Engine(context, self.notices)
        check_evaluation(self.federation, self.parts)
        self.selection = Selection(asked.evaluate.select, resumed.best if resumed else None)
        self.events = ScoreEvents(self.federation)
        proxy = proxy_digest(asked.distill.proxy, self.roster.model, asked.data)
        digest = self.roster.data_digest + proxy
        check_data(job, resumed, digest, self.roster.arrangement)
        self.inputs = Provenance(
            data=digest, arrangement=self.roster.arrangement, code=self._code()
        )

    def complete(self) -> None:
        experiment = self.experiment
        private = self._open_budget() if self.budget.is_limited else []
        # First, since a method may still refuse the model, and then nothing is to be left behind.
        state = self.restore() if self.resumed else self._begin()
        earlier_release.keep_release(self.folder)
        for outdated in (self.folder.summary, self.folder.report):
            outdated.unlink(missing_ok=True)
        if self.resumed and planned_rounds(self.resumed) != experiment.rounds:
            self._resize(self.resumed)
        if not self.resumed:
            self.folder.write_config(experiment)
        self._rewind_log(state.round)
        self._save(state, self.selection.best)
        self.folder.write_config(experiment)  # after the checkpoint, which vouches for a change
        self._announce(state.round)
        # Said anew at every start.
        standing = [*self.roster.notes, *private, *self.engine.advice(state)]
        for text in standing:
            self.tell(text)
        for text in self.roster.caveats:
            self.caveat(text)
        if self.as_0_3 and self.roster.model.inputs.has_shares:
            self.caveat(EARLIER_ENCODING)
        state, scored = self._train(state)
        best = self.selection.best
        if best and best.round < state.round:
            state = self.selection.chosen(state, self.parts)
            scored = None
        elif experiment.evaluate.selects and experiment.rounds and not best:
            self.caveat("No round was scored on all validation examples, so the last is released.")
        if self.federation.real:
            earlier_release.mark_sites_may_differ(self.folder)
        ending = end_run(
            self.engine,
            state,
            scored,
            assess=self.federation.shares_scores,
            on_stage=self._report_stage,
        )
        summary = blank_summary(experiment, self.federation.task.name, "completed", self.folder)
        details = store_release(self.engine, ending, self.roster, self.folder, summary)
        earlier_release.remove_superseded(
            self.folder,
            models=[self.folder.path / model.file for model in summary.models],
            served={self.folder.clients / folder_name(name) for name in ending.delivery.reported},
            personalised=any(part.personalises for part in self.parts),
        )
        self.folder.write_details(details, self.log)
        summary.outliers = self.ledger.outliers()
        summary.inputs = self.inputs.model_dump()
        summary.selected = None
        if best:
            summary.selected = Selected(
                round=best.round, score=self.selection.key, value=best.score
            )
        disclosed = Notices()
        for text in first_caveats(summary, self.federation):
            disclosed.caveat(text)
        for text in never_trained(self.federation, self.parts, state.accepted, self.ledger.missed):
            disclosed.caveat(text)
        disclosed.extend(map(Notice, standing))
        disclosed.extend(self.notices)
        for text in missed_rounds(state.accepted, self.ledger.missed):
            disclosed.caveat(text)
        for text in run_warnings(summary, self.federation):
            disclosed.warning(text)
        summary.disclose(disclosed)
        self.folder.write_summary(summary)
        earlier_release.forget_release(self.folder)
        self.tell(f"The report is {self.folder.report}")

    def note(self, text: str) -> None:
        self.notices.note(text)

    def caveat(self, text: str) -> None:
        self.notices.caveat(text)

    def _keep(self, notice: Notice) -> None:
        self.ledger.keep(notice)
        self.report(notice_event(notice))

    def tell(self, text: str) -> None:
        self.report(note_event(text))

    def _train(self, start: ServerState) -> tuple[ServerState, Evaluation | None]:
        """The state after the last round, and its evaluation if this process made one."""
        last = self.experiment.rounds
        state = start
        scored = None
        due = partial(self.experiment.evaluate.is_due, rounds=last)
        # A client drops its older state as it trains, which the last checkpoint would still need.
        stateless = not (self.budget.is_limited or any(part.keeps_state for part in self.parts))
        # A message to a real site is dear, so it scores a model when it gets it for the next round.
        selects = self.experiment.evaluate.selects  # which needs a round's score at once
        defer = self.federation.real and self.federation.shares_scores and not selects
        rounds = self.engine.rounds(start, last, due, defer)
        with self.clients.deferring(stateless) as while_they_train:
            for state, result in rounds:
                scored = result.evaluation
                line = metrics_line(state.round, result)
                if selects:
                    self.selection, score = self.selection.after(self.engine, state, result)
                    line |= {} if score is None else {f"validation_{self.selection.key}": score}
                while_they_train(
                    partial(self._store_round, state, result, line, self.selection.best)
                )
        return state, scored

    def _store_round(
        self, state: ServerState, result: RoundResult, line: dict[str, Any], best: Best | None
    ) -> None:
        earlier = logged_scores(result.previous)
        if earlier:
            self.folder.metrics.amend(self.log, earlier)
            self.report(self.events.scored(state.round - 1, earlier))
        self.folder.metrics.append(line)
        self.log.append(line_checksum(line))
        participation = result.training.participation
        self.ledger.count_round(participation.failures, participation.passed_over)
        far = result.training.logs.get(outliers.LOG, {}).get("far")
        if far is not None:
            self.ledger.count_distances(participation.used, far)
            for client in self.ledger.outliers():
                self.note(f"The updates of {client.name} stay far from the other clients'.")
        self._save(state, best)
        self.report(self.events.round(line))

    def _report_stage(self, name: str, evaluation: Evaluation) -> None:
        self.report(self.events.stage(name, evaluation))

    def _resize(self, resumed: Checkpoint) -> None:
        """Say what it means that the run now has another length than its checkpoint planned."""
        longer = self.experiment.rounds > planned_rounds(resumed)
        change = "extended" if longer else "shortened"
        self.note(f"The run was {change} after round {resumed.round}.")
        for text in resizing_caveats(self.experiment, resumed, self.released_round):
            self.caveat(text)
        if self.folder.earlier_release.completed_summary():
            self.tell(
                f"The release of round {self.released_round} stays in use until this run is "
                f"complete. To go back to it, resume with rounds = {self.released_round}."
            )

    def _rewind_log(self, done: int) -> None:
        lines = self.folder.metrics.rewind(done, self.resumed.log if self.resumed else [])
        checksums = {line["round"]: line_checksum(line) for line in lines}
        self.log = [checksums.get(number, 0) for number in range(1, done + 1)]
        for text in describe_lost(lines, done):
            self.note(text)

    def _code(self) -> dict[str, str]:
        """A user may mend their code and resume, but then two versions have made the model."""
        now = code_digests(self.experiment)
        if not self.resumed:
            return now | weights_digest(self.experiment)
        stored = self.resumed.code
        done = self.resumed.round
        for name in changed(stored, now):
            self.caveat(f"The code of '{name}' was changed after round {done}.")
            now[name] = blend(stored[name], now[name])
        return {k: v for k, v in stored.items() if k == WEIGHTS} | now

    def _announce(self, done: int) -> None:
        samples = sum(filter(None, self.roster.samples.values()))
        pooled = (
            int(self.federation.class_counts("train").sum()) // self.federation.task.answers_each
        )
        self.report(
            {
                "event": "start",
                "task": self.federation.task.name,
                "method": self.experiment.method,
                "rounds": self.experiment.rounds,
                "done": done,
                "clients": len(self.roster.samples),
                "samples": samples or pooled or None,
                "device": self.roster.device,
                "precision": self.roster.precision,
                "out": str(self.folder.path),
            }
        )

    def _budget(self) -> ServerBudget:
        run = self.clients.membership.run if isinstance(self.clients, SiteGrid) else SIMULATION
        return server_budget(self.experiment, self.folder.checkpoint.parent, run)

    def _open_budget(self) -> list[str]:
        """From here on the run is only ever resumed, under its name, so that no site forgets it."""
        notes = list(private_notes(self.federation, self.roster))
        for text in private_caveats(self.federation, self.roster):
            self.caveat(text)
        self.budget.open()
        if not self.resumed:
            self.folder.write_config(self.experiment)
        return notes

    def _begin(self) -> ServerState:
        try:
            model = starting_model(self.clients, self.notices, self.budget)
            return self.engine.begin(model)
        except RunError:  # the input is good, so leave a run to resume
            self.folder.write_config(self.experiment)
            raise

    def _save(self, state: ServerState, best: Best | None) -> None:
        clients = self.clients
        nested = (nest(f"{method}/", own) for method, own in state.methods.items())
        Checkpoint(
            round=state.round,
            model=state.model,
            methods={name: array for own in nested for name, array in own.items()},
            accepted=dict(state.accepted),
            settings=self.experiment.to_flat(),
            data_digest=self.inputs.data,
            sites=clients.membership.model_dump() if isinstance(clients, SiteGrid) else None,
            arrangement=self.inputs.arrangement,
            code=self.inputs.code,
            ledger=self.ledger,
            log=self.log,
            best=best,
            counts_patients=not self.as_0_3,
            units=clients.setup.units,
        ).save(self.folder.checkpoint)

    def restore(self) -> ServerState:
        stored = self.resumed
        assert stored is not None
        methods = {part.name: unnest(f"{part.name}/", stored.methods) for part in self.parts}
        return ServerState(stored.round, stored.model, methods, stored.accepted)
