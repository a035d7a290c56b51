"""A run's settings, rounds and scores in MLflow."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.server.events import Event, Report, note_event
from fedmeadow.server.job import Job
from fedmeadow.server.store.metrics_log import scalars

_EXPERIMENT = "fedmeadow"
_FOLDER_TAG = "fedmeadow.out"


@contextmanager
def also_to_mlflow(job: Job, report: Report) -> Iterator[Report]:
    """Yield a report that also logs to MLflow, if `log.mlflow` asks for that."""
    if not job.experiment.log.mlflow:
        yield report
        return
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # it reads this when it is imported
    tracker = _Tracker(job, import_extra("mlflow", "mlflow", "log.mlflow"), report)
    try:
        yield tracker.log
    except BaseException as error:
        tracker.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    tracker.end("FINISHED")


class _Tracker:
    def __init__(self, job: Job, mlflow: Any, report: Report) -> None:
        self._job = job
        self._mlflow = mlflow
        self._report = report
        self._client: Any = None
        self._run = ""
        self._scalars: list[str] = []

    def log(self, event: Event) -> None:
        if event["event"] == "start":  # only now is the folder this run's
            self._scalars = scalars(event["task"])
            try:
                self._open()
            except Exception as error:
                raise InputError(f"log.mlflow cannot start a run: {explain(error)}") from error
        if self._run and event["event"] in ("round", "scored"):
            with self._dispensable():
                self._metrics({key: event.get(key) for key in self._scalars}, event["round"])
        self._report(event)

    def end(self, status: str) -> None:
        if not self._run:
            return
        with self._dispensable():
            summary = self._job.folder.completed_summary() if status == "FINISHED" else None
            if summary:
                keys = presenter_of(summary.task).scores
                released = {f"released/{key}": summary.value(key) for key in keys}
                self._metrics(released, summary.rounds)
            self._client.set_terminated(self._run, status)

    @contextmanager
    def _dispensable(self) -> Iterator[None]:
        """Give MLflow up after any error, since a log that is lost must not cost the training."""
        try:
            yield
        except Exception as error:
            self._run = ""
            self._report(note_event(f"MLflow gets no more: {explain(error)}"))

    def _open(self) -> None:
        """Start an MLflow run, or on a resume go on in the one that names this folder."""
        job = self._job
        address = os.environ.get("MLFLOW_TRACKING_URI")
        if not address:
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
            address = (job.out / "mlruns").as_uri()
        client = self._mlflow.MlflowClient(address)
        self._client = client
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _EXPERIMENT)
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        runs = client.search_runs([experiment]) if job.resume else []
        earlier = [run for run in runs if run.data.tags.get(_FOLDER_TAG) == str(job.out)]
        if earlier:
            self._run = earlier[0].info.run_id
            client.update_run(self._run, "RUNNING")
            return
        run = client.create_run(experiment, tags={_FOLDER_TAG: str(job.out)}, run_name=job.out.name)
        self._run = run.info.run_id
        settings = _parameters(job.experiment).items()
        params = [self._mlflow.entities.Param(key, value) for key, value in settings]
        client.log_batch(self._run, params=params)

    def _metrics(self, values: Mapping[str, float | None], step: int) -> None:
        for key, value in values.items():
            if value is not None:
                self._client.log_metric(self._run, key, value, step=step)


def _parameters(experiment: Experiment) -> dict[str, str]:
    """Return the settings by their dotted keys.

    A setting that is itself a table, such as `data.rename`, is one JSON value. Its keys are the
    user's words, and MLflow takes few characters in a name.
    """
    parameters = {}
    for name, table in experiment.to_tables().items():
        if not isinstance(table, dict):
            parameters[name] = str(table)
            continue
        for key, value in table.items():
            text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
            parameters[f"{name}.{key}"] = text
    return parameters
