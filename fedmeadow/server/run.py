"""One run on a Grid: drive the loop, and keep the run folder true after every round."""

from typing import Any

from flwr.serverapp import Grid

from fedmeadow.common import wire
from fedmeadow.common.arrays import Arrays, nest, unnest
from fedmeadow.common.device import using_threads
from fedmeadow.common.errors import explain
from fedmeadow.common.models.model_file import NO_GLOBAL_HEAD, save_model
from fedmeadow.common.text import some
from fedmeadow.common.training import TRAIN_LOSS
from fedmeadow.server.checkpoint import Checkpoint
from fedmeadow.server.client_grid import ClientGrid
from fedmeadow.server.events import Report
from fedmeadow.server.job import Job, load_checkpoint
from fedmeadow.server.scores import client_scores, domain_scores, global_scores
from fedmeadow.server.summary import blank_summary, record_stop
from fedmeadow.strategies.composed import ComposedStrategy
from fedmeadow.strategies.evaluation import Evaluation
from fedmeadow.strategies.loop import Done, Loop
from fedmeadow.strategies.part import has_global_head
from fedmeadow.strategies.registry import make_parts


def execute(grid: Grid, job: Job, report: Report) -> None:
    folder = job.folder
    with folder.locked(), using_threads(job.experiment.train.threads):
        if not job.resume:
            folder.check_unused()  # again: another run may have come first
        elif folder.completed_summary():
            return
        try:
            _Run(grid, job, report).complete()
        except KeyboardInterrupt:
            record_stop(job, "interrupted")
            raise
        except Exception as error:
            record_stop(job, "failed", explain(error))
            raise


class _Run:
    def __init__(self, grid: Grid, job: Job, report: Report) -> None:
        asked = job.experiment
        self.folder, self.report = job.folder, report
        self.clients = ClientGrid(grid, asked, job.folder.clients)
        self.roster = self.clients.roster
        self.experiment = asked.settled(self.roster.model.image_size, self.roster.precision)
        self.strategy = ComposedStrategy(
            make_parts(asked.method, asked.options),
            fraction_train=asked.train.fraction,
            seed=asked.seed,
        )
        self.strategy.spill_folder = job.folder.checkpoint.parent
        self.loop = Loop(self.strategy, self.clients, self.note)
        self.notes: list[str] = []
        self.resumed = load_checkpoint(job, self.roster.data_digest)

    def complete(self) -> None:
        experiment, done = self.experiment, self.resumed.round if self.resumed else 0
        # First, since a method may still refuse the model, and then nothing is to be left behind.
        model = self._restore(self.resumed) if self.resumed else self._begin()
        self.folder.summary.unlink(missing_ok=True)
        self.folder.write_config(experiment)
        self.folder.rewind_metrics(done)
        self._save(done, model)
        self._announce(done)
        for text in self.roster.notes:
            self.note(text)
        self.loop.advise(model)
        numbers = range(done + 1, experiment.rounds + 1)
        for round_ in self.loop.rounds(wire.to_record(model), numbers, experiment.evaluate.every):
            model, line = wire.from_record(round_.arrays), _metrics_line(round_)
            self.folder.append_metrics(line)
            self._save(round_.number, model)
            self.report({"event": "round", "rounds": experiment.rounds, **line})
        self._finish(model)

    def note(self, text: str) -> None:
        self.notes.append(text)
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
        return self.loop.begin(wire.from_record(self.clients.initial_arrays()))

    def _save(self, number: int, model: Arrays) -> None:
        states = (nest(f"{part.name}/", part.state) for part in self.strategy.parts)
        Checkpoint(
            round=number,
            model=model,
            methods={name: array for state in states for name, array in state.items()},
            accepted=self.strategy.accepted,
            settings=self.experiment.to_flat(),
            data_digest=self.roster.data_digest,
        ).save(self.folder.checkpoint)

    def _restore(self, checkpoint: Checkpoint) -> Arrays:
        self.strategy.accepted = dict(checkpoint.accepted)
        for part in self.strategy.parts:
            part.state = unnest(f"{part.name}/", checkpoint.methods)
        return checkpoint.model

    def _finish(self, trained: Arrays) -> None:
        parts = self.strategy.parts
        scorable = has_global_head(parts, finished=False)
        latest = self._evaluate(trained) if scorable else Evaluation()
        stages = {"trained": latest}
        alternatives = {
            name: self._evaluate(model).test.accuracy
            for part in parts
            for name, model in part.alternatives(trained).items()
        }
        model = trained
        for name, finished in self.loop.finishes(trained):
            if finished is not model:
                model, latest = finished, self._evaluate(finished)
            stages[name] = latest
            self.report({"event": "stage", "name": name, "accuracy": latest.test.accuracy})
        if not (has_global := has_global_head(parts, finished=True)):
            self.note(NO_GLOBAL_HEAD)
        save_model(self.folder.model, self.roster.model, model, head_trained=has_global)
        reported = self.loop.release(model, trained)
        if unscored := sorted(name for name, scores in reported.items() if not scores):
            self.note(f"Not scored, for lack of test examples of their classes: {some(unscored)}.")
        self.folder.write_summary(
            blank_summary(self.experiment, "completed", self.experiment.rounds)
            | global_scores(stages, self.roster.model.classes, self.loop.queries.class_counts)
            | client_scores(self.roster, reported, has_global)
            | domain_scores(self.roster, latest, reported, has_global)
            | {"alternatives": alternatives, "notes": self.notes}
        )

    def _evaluate(self, model: Arrays) -> Evaluation:
        self.loop.evaluate(self.experiment.rounds, wire.to_record(model))
        self.strategy.attendance.require_any("the evaluation")
        return self.strategy.evaluation


def _metrics_line(done: Done) -> dict[str, Any]:
    attendance, scores = done.attendance, dict(done.scores or {})
    return {
        "round": done.number,
        "seconds": round(done.seconds, 4),
        "clients": len(attendance.used),
        "failed": len(attendance.failures),
        "train_loss": done.metrics.get(TRAIN_LOSS),
        "bytes_up": attendance.bytes_up,
        "bytes_down": attendance.bytes_down,
        **{key: scores[key] for key in ("accuracy", "validation_accuracy") if key in scores},
        **done.logs,
        "cohort": sorted(attendance.asked.values()),
        "failures": dict(sorted(attendance.failures.items())),
    }
