"""A run's settings, rounds and scores in MLflow."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.tasks.classification.estimates import KEYS
from fedmeadow.server.events import SCALARS, Event, Report
from fedmeadow.server.job import Job

_EXPERIMENT = "fedmeadow"
_FOLDER_TAG = "fedmeadow.out"


@contextmanager
def also_to_mlflow(job: Job, report: Report) -> Iterator[Report]:
    if not job.experiment.log.mlflow:
        yield report
        return
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # it reads this when it is imported
    tracker = _Tracker(job, import_extra("mlflow", "mlflow", "log.mlflow"), report)
    try:
        yield tracker.log
    except BaseException as error:
        tracker.log({"event": "end", "killed": isinstance(error, KeyboardInterrupt)})
        raise
    tracker.log({"event": "end", "summary": job.folder.completed_summary()})


class _Tracker:
    def __init__(self, job: Job, mlflow: Any, report: Report) -> None:
        self._job = job
        self._mlflow = mlflow
        self._report = report
        self._client: Any = None
        self._run = ""

    def log(self, event: Event) -> None:
        if event["event"] == "start":  # only now is the folder this run's
            try:
                self._open()
            except Exception as error:
                raise InputError(f"log.mlflow cannot start a run: {explain(error)}") from error
        try:
            if self._run:
                self._record(event)
        except Exception as error:  # a log that is lost must not cost the training
            self._run = ""
            self._report({"event": "note", "text": f"MLflow gets no more: {explain(error)}"})
        if event["event"] != "end":
            self._report(event)

    def _open(self) -> None:
        """A resumed run goes on in the MLflow run that names its folder."""
        job = self._job
        address = os.environ.get("MLFLOW_TRACKING_URI")
        if not address:
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
            address = (job.out / "mlruns").as_uri()
        client = self._client = self._mlflow.MlflowClient(address)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _EXPERIMENT)
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        runs = client.search_runs([experiment]) if job.resume else []
        own = [run for run in runs if run.data.tags.get(_FOLDER_TAG) == str(job.out)]
        if own:
            self._run = own[0].info.run_id
            client.update_run(self._run, "RUNNING")
            return
        run = client.create_run(experiment, tags={_FOLDER_TAG: str(job.out)}, run_name=job.out.name)
        self._run = run.info.run_id
        settings = _parameters(job.experiment).items()
        params = [self._mlflow.entities.Param(key, value) for key, value in settings]
        client.log_batch(self._run, params=params)

    def _record(self, event: Event) -> None:
        if event["event"] in ("round", "scored"):
            self._metrics({key: event.get(key) for key in SCALARS}, event["round"])
        elif summary := event.get("summary"):
            self._metrics({f"released/{key}": summary[key] for key in KEYS}, summary["rounds"])
            self._client.set_terminated(self._run)
        elif event["event"] == "end":
            self._client.set_terminated(self._run, "KILLED" if event.get("killed") else "FAILED")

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
