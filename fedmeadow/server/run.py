"""One run on a Grid: drive the loop, and keep the run folder true after every round."""

from collections.abc import Collection
from functools import partial
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid
from pydantic import ValidationError

from fedmeadow.common.arrays import Arrays, nest, unnest
from fedmeadow.common.data.proxy import check_proxy, proxy_digest
from fedmeadow.common.device import using_threads
from fedmeadow.common.errors import InputError, RunError, explain
from fedmeadow.common.models.pretrained import with_preprocessing
from fedmeadow.common.protocol import wire
from fedmeadow.common.training.loop import TRAIN_LOSS
from fedmeadow.server.caveats import missed_rounds, never_trained
from fedmeadow.server.events import Report
from fedmeadow.server.grids.real_sites import SiteGrid
from fedmeadow.server.job import Job, check_data, load_checkpoint
from fedmeadow.server.release import Ending
from fedmeadow.server.roll_call import roll_call
from fedmeadow.server.sites.register import Membership
from fedmeadow.server.start import starting_model
from fedmeadow.server.store.checkpoint import Checkpoint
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
from fedmeadow.server.summary import blank_summary, disclosures, record_stop
from fedmeadow.server.tensorboard import also_to_tensorboard
from fedmeadow.server.undelivered import deliver_late
from fedmeadow.strategies.aggregation.aggregator import can_fold
from fedmeadow.strategies.composed import ComposedStrategy
from fedmeadow.strategies.registry import make_parts
from fedmeadow.strategies.rounds.engine import Done, Loop
from fedmeadow.strategies.rounds.evaluation import Evaluation
from fedmeadow.strategies.rounds.exchange import TooFewRepliesError


def execute(grid: Grid, job: Job, report: Report) -> None:
    folder = job.folder
    with folder.locked(), using_threads(job.experiment.train.threads):
        if not job.resume:
            folder.check_unused()  # again: another run may have come first
        elif summary := folder.completed_summary():
            if summary.get("undelivered"):
                _deliver(grid, job, report, summary)
            return
        try:
            with also_to_tensorboard(job, report) as logged:
                _Run(grid, job, logged).complete()
        except KeyboardInterrupt:
            record_stop(job, "interrupted")
            raise
        except Exception as error:
            record_stop(job, "failed", explain(error))
            raise


def _deliver(grid: Grid, job: Job, report: Report, summary: dict[str, Any]) -> None:
    """The run stays completed whoever comes, so one site is quorum enough."""
    if not job.folder.checkpoint.exists():
        raise InputError(f"The models cannot be delivered without {job.folder.checkpoint}.")
    alone = job.experiment.changed(faults=job.experiment.faults.changed(quorum=0.0))
    try:
        run = _Run(
            grid, job.model_copy(update={"experiment": alone}), report, summary["undelivered"]
        )
    except TooFewRepliesError as error:
        report({"event": "note", "text": str(error)})
        return
    run.restore()
    deliver_late(run.loop, run.roster, job.folder, summary)


class _Run:
    def __init__(self, grid: Grid, job: Job, report: Report, awaited: Collection[str] = ()) -> None:
        self.folder, self.report = job.folder, report
        self.resumed = resumed = load_checkpoint(job)
        self.ledger = resumed.ledger if resumed and resumed.ledger else Ledger()
        self.log: list[int] = []  # the checksums of the lines of metrics
        asked = job.experiment if resumed else with_preprocessing(job.experiment)
        check_proxy(asked.distill.proxy)  # now, not after every site has joined
        try:
            earlier = (
                Membership.model_validate(resumed.sites) if resumed and resumed.sites else None
            )
        except ValidationError:
            raise InputError(f"The checkpoint {job.folder.checkpoint} is damaged.") from None
        self.clients = roll_call(
            grid, asked, job.folder.clients, job.out.name, self.tell, earlier, awaited
        )
        self.roster, self.federation = self.clients.roster, self.clients.federation()
        self.experiment = asked.settled(self.roster.model.image_size, self.roster.precision)
        self.strategy = ComposedStrategy(
            make_parts(asked.method, asked.options),
            fraction_train=asked.train.fraction,
            seed=asked.seed,
        )
        self.strategy.spill_folder = job.folder.checkpoint.parent
        self.strategy.quorum = asked.faults.quorum
        folds = can_fold(self.strategy.parts) and not self.federation.real
        config = ConfigRecord({wire.FOLD: folds and not self.clients.deadline})
        self.loop = Loop(
            self.strategy, self.clients, self.note, self.caveat, self.clients.deadline, config
        )
        digest = self.roster.data_digest + proxy_digest(asked.distill.proxy, self.roster.model)
        check_data(job, resumed, digest, self.roster.arrangement)
        self.inputs = Provenance(
            data=digest, arrangement=self.roster.arrangement, code=self._code()
        )

    def complete(self) -> None:
        experiment, done = self.experiment, self.resumed.round if self.resumed else 0
        # First, since a method may still refuse the model, and then nothing is to be left behind.
        model = self.restore() if self.resumed else self._begin()
        for outdated in (self.folder.summary, self.folder.report):
            outdated.unlink(missing_ok=True)
        if not self.resumed:
            self.folder.write_config(experiment)
        self._rewind_log(done)
        self._save(done, model)
        self.folder.write_config(experiment)  # after the checkpoint, which vouches for a change
        self._announce(done)
        standing = [*self.roster.notes, *self.loop.advice(model)]  # said anew at every start
        for text in standing:
            self.tell(text)
        model, scored = self._train(model, range(done + 1, experiment.rounds + 1))
        ending = Ending(self.loop, self.federation, self.roster, self.folder, self.report)
        scores, details = ending.release(model, scored)
        self.folder.write_details(details, self.log)
        accepted, ledger = self.strategy.accepted, self.ledger
        caveats = [
            *never_trained(self.federation, self.strategy.parts, accepted, ledger.missed),
            *ledger.caveats,
            *missed_rounds(accepted, ledger.missed),
        ]
        self.folder.write_summary(
            blank_summary(experiment, "completed", experiment.rounds)
            | scores
            | disclosures(caveats, [*standing, *ledger.notes])
            | {"inputs": self.inputs.model_dump()}
        )
        self.tell(f"The report is {self.folder.report}")

    def note(self, text: str) -> None:
        if text not in self.ledger.notes:
            self.ledger.notes.append(text)
            self.tell(text)

    def caveat(self, text: str) -> None:
        if text not in self.ledger.caveats:
            self.ledger.caveats.append(text)
            self.tell(text)

    def tell(self, text: str) -> None:
        self.report({"event": "note", "text": text})

    def _train(self, model: Arrays, numbers: range) -> tuple[Arrays, Evaluation | None]:
        """The model after the last round, and its evaluation if this process made one."""
        due = partial(self.experiment.evaluate.is_due, rounds=self.experiment.rounds)
        ride, scored = self.federation.real, None  # a SuperNode starts a process for every message
        for round_ in self.loop.rounds(wire.to_record(model), numbers, due, ride):
            model, line = wire.view_record(round_.arrays), _metrics_line(round_)
            scored = round_.evaluation
            if earlier := _logged_scores(round_.earlier):
                self.folder.metrics.amend(self.log, earlier)
                self.report(
                    {"event": "scored", "round": round_.number - 1, "accuracy": None} | earlier
                )
            self.folder.metrics.append(line)
            self.log.append(line_checksum(line))
            self.ledger.count_round(round_.attendance.failures, round_.attendance.passed_over)
            self._save(round_.number, model)
            self.report({"event": "round", "rounds": self.experiment.rounds, **line})
        return model, scored

    def _rewind_log(self, done: int) -> None:
        lines = self.folder.metrics.rewind(done, self.resumed.log if self.resumed else [])
        checksums = {line["round"]: line_checksum(line) for line in lines}
        self.log = [checksums.get(number, 0) for number in range(1, done + 1)]
        for text in describe_lost(lines, done):
            self.note(text)
        for line in lines if self.resumed and not self.resumed.ledger else ():
            self.ledger.count_round(line["failures"])  # format 1 has only the log to tell

    def _code(self) -> dict[str, str]:
        """A user may mend their code and resume, but then two versions have made the model."""
        now = code_digests(self.experiment)
        if not self.resumed:
            return now | weights_digest(self.experiment)
        stored, done = self.resumed.code, self.resumed.round
        for name in changed(stored, now):
            self.caveat(f"The code of '{name}' was changed after round {done}.")
            now[name] = blend(stored[name], now[name])
        return {k: v for k, v in stored.items() if k == WEIGHTS} | now

    def _announce(self, done: int) -> None:
        self.report(
            {
                "event": "start",
                "method": self.experiment.method,
                "rounds": self.experiment.rounds,
                "done": done,
                "clients": len(self.roster.samples),
                "samples": sum(self.roster.samples.values()),
                "device": self.roster.device,
                "precision": self.roster.precision,
                "out": str(self.folder.path),
            }
        )

    def _begin(self) -> Arrays:
        try:
            return self.loop.begin(starting_model(self.clients, self.note, self.caveat))
        except RunError:  # the input is good, so leave a run to resume
            self.folder.write_config(self.experiment)
            raise

    def _save(self, number: int, model: Arrays) -> None:
        clients = self.clients
        states = (nest(f"{part.name}/", part.state) for part in self.strategy.parts)
        Checkpoint(
            round=number,
            model=model,
            methods={name: array for state in states for name, array in state.items()},
            accepted=self.strategy.accepted,
            settings=self.experiment.to_flat(),
            data_digest=self.inputs.data,
            sites=clients.membership.model_dump() if isinstance(clients, SiteGrid) else None,
            arrangement=self.inputs.arrangement,
            code=self.inputs.code,
            ledger=self.ledger,
            log=self.log,
        ).save(self.folder.checkpoint)

    def restore(self) -> Arrays:
        checkpoint = self.resumed
        assert checkpoint is not None
        self.strategy.accepted = dict(checkpoint.accepted)
        for part in self.strategy.parts:
            part.state = unnest(f"{part.name}/", checkpoint.methods)
        return checkpoint.model


def _logged_scores(evaluation: Evaluation | None) -> dict[str, Any]:
    """Scores that lack a client stand apart, so that no curve mixes them with the others."""
    if evaluation is None:
        return {}
    if evaluation.missing:
        return {"unscored": sorted(evaluation.missing), "partial": evaluation.accuracies()}
    return evaluation.accuracies()


def _metrics_line(done: Done) -> dict[str, Any]:
    attendance = done.attendance
    return {
        "round": done.number,
        "seconds": round(done.seconds, 4),
        "clients": len(attendance.used),
        "failed": len(attendance.failures),
        "train_loss": done.metrics.get(TRAIN_LOSS),
        "bytes_up": attendance.bytes_up,
        "bytes_down": attendance.bytes_down,
        **_logged_scores(done.evaluation),
        **done.logs,
        "cohort": sorted(attendance.asked.values()),
        "failures": dict(sorted(attendance.failures.items())),
    }
