"""One run on a Grid: drive the loop, and keep the run folder true after every round."""

from functools import partial
from typing import Any

from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from fedmeadow.common import wire
from fedmeadow.common.arrays import Arrays, nest, unnest
from fedmeadow.common.data.proxy import check_proxy, proxy_digest
from fedmeadow.common.device import using_threads
from fedmeadow.common.errors import explain
from fedmeadow.common.models.pretrained import with_preprocessing
from fedmeadow.common.training import TRAIN_LOSS
from fedmeadow.server.checkpoint import Checkpoint
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job, check_data, load_checkpoint
from fedmeadow.server.register import Membership
from fedmeadow.server.release import release
from fedmeadow.server.roll_call import roll_call
from fedmeadow.server.site_grid import SiteGrid
from fedmeadow.server.start import starting_model
from fedmeadow.server.summary import blank_summary, record_stop
from fedmeadow.server.tensorboard import also_to_tensorboard
from fedmeadow.strategies.aggregation import can_fold
from fedmeadow.strategies.composed import ComposedStrategy
from fedmeadow.strategies.loop import Done, Loop
from fedmeadow.strategies.registry import make_parts


def execute(grid: Grid, job: Job, report: Report) -> None:
    folder = job.folder
    with folder.locked(), using_threads(job.experiment.train.threads):
        if not job.resume:
            folder.check_unused()  # again: another run may have come first
        elif folder.completed_summary():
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


class _Run:
    def __init__(self, grid: Grid, job: Job, report: Report) -> None:
        self.folder, self.report = job.folder, report
        self.notes: list[str] = []
        self.resumed = load_checkpoint(job)
        asked = job.experiment if self.resumed else with_preprocessing(job.experiment)
        earlier = self.resumed and self.resumed.sites
        check_proxy(asked.distill.proxy)  # now, not after every site has joined
        self.clients = roll_call(
            grid,
            asked,
            job.folder.clients,
            job.out.name,
            self.tell,
            Membership.model_validate(earlier) if earlier else None,
        )
        self.roster = self.clients.roster
        self.experiment = asked.settled(self.roster.model.image_size, self.roster.precision)
        self.strategy = ComposedStrategy(
            make_parts(asked.method, asked.options),
            fraction_train=asked.train.fraction,
            seed=asked.seed,
        )
        self.strategy.spill_folder = job.folder.checkpoint.parent
        self.strategy.quorum = asked.faults.quorum
        folds = can_fold(self.strategy.parts) and not self.clients.scene().real
        config = ConfigRecord({wire.FOLD: folds and not self.clients.deadline})
        self.loop = Loop(self.strategy, self.clients, self.note, self.clients.deadline, config)
        self.digest = self.roster.data_digest + proxy_digest(asked.distill.proxy, self.roster.model)
        check_data(job, self.resumed, self.digest)

    def complete(self) -> None:
        experiment, done = self.experiment, self.resumed.round if self.resumed else 0
        # First, since a method may still refuse the model, and then nothing is to be left behind.
        model = self._restore(self.resumed) if self.resumed else self._begin()
        for outdated in (self.folder.summary, self.folder.report):
            outdated.unlink(missing_ok=True)
        self.folder.write_config(experiment)
        self.folder.rewind_metrics(done)
        self._save(done, model)
        self._announce(done)
        for text in self.roster.notes:
            self.note(text)
        self.loop.advise(model)
        numbers = range(done + 1, experiment.rounds + 1)
        due = partial(experiment.evaluate.is_due, rounds=experiment.rounds)
        ride = self.clients.scene().real  # there, every message has a price
        for round_ in self.loop.rounds(wire.to_record(model), numbers, due, ride):
            model, line = wire.view_record(round_.arrays), _metrics_line(round_)
            if earlier := _accuracies(round_.earlier_scores):
                self.folder.amend_metrics(earlier)
                self.report(
                    {"event": "scored", "round": round_.number - 1, "accuracy": None} | earlier
                )
            self.folder.append_metrics(line)
            self._save(round_.number, model)
            self.report({"event": "round", "rounds": experiment.rounds, **line})
        scores = release(self.loop, model, experiment.rounds, self.roster, self.folder, self.report)
        blank = blank_summary(experiment, "completed", experiment.rounds)
        self.folder.write_summary(blank | scores | {"notes": self.notes})
        self.tell(f"The report is {self.folder.report}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.tell(text)

    def tell(self, text: str) -> None:
        self.report({"event": "note", "text": text})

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
        return self.loop.begin(starting_model(self.clients, self.note))

    def _save(self, number: int, model: Arrays) -> None:
        clients = self.clients
        states = (nest(f"{part.name}/", part.state) for part in self.strategy.parts)
        Checkpoint(
            round=number,
            model=model,
            methods={name: array for state in states for name, array in state.items()},
            accepted=self.strategy.accepted,
            settings=self.experiment.to_flat(),
            data_digest=self.digest,
            sites=clients.membership.model_dump() if isinstance(clients, SiteGrid) else None,
        ).save(self.folder.checkpoint)

    def _restore(self, checkpoint: Checkpoint) -> Arrays:
        self.strategy.accepted = dict(checkpoint.accepted)
        for part in self.strategy.parts:
            part.state = unnest(f"{part.name}/", checkpoint.methods)
        return checkpoint.model


def _accuracies(scores: MetricRecord | None) -> dict[str, Any]:
    return {k: v for k, v in (scores or {}).items() if k in ("accuracy", "validation_accuracy")}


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
        **_accuracies(done.scores),
        **done.logs,
        "cohort": sorted(attendance.asked.values()),
        "failures": dict(sorted(attendance.failures.items())),
    }
