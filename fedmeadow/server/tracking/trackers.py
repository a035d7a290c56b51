"""A run's rounds and scores in TensorBoard and in MLflow."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.server.events import Event, Report, note_event
from fedmeadow.server.job import Job
from fedmeadow.server.store.metrics_log import scalars

_EXPERIMENT = "fedmeadow"
_FOLDER_TAG = "fedmeadow.out"


@contextmanager
def tracking(job: Job, report: Report) -> Iterator[Report]:
    """Yield a report that also logs to the trackers which `[log]` asks for."""
    with ExitStack() as stack:
        trackers: list[_TensorBoard | _MLflow] = []
        if job.experiment.log.tensorboard:
            trackers.append(_TensorBoard(job, stack))
        if job.experiment.log.mlflow:
            trackers.append(stack.enter_context(_MLflow(job, report)))
        keys: list[str] = []

        def log(event: Event) -> None:
            if event["event"] == "start":  # only now is the folder this run's
                keys.extend(scalars(event["task"]))
                for tracker in trackers:
                    tracker.start(event["done"])
            elif event["event"] in ("round", "scored", "stage"):
                values = {key: event[key] for key in keys if event.get(key) is not None}
                for tracker in trackers:
                    tracker.log(event, values)
            report(event)

        yield log


class _TensorBoard:
    def __init__(self, job: Job, stack: ExitStack) -> None:
        self._job = job
        self._stack = stack
        self._module = import_extra("torch.utils.tensorboard", "tensorboard", "log.tensorboard")

    def start(self, done: int) -> None:
        writer = self._module.SummaryWriter(self._job.out / "tensorboard", purge_step=done + 1)
        self._writer = self._stack.enter_context(closing(writer))

    def log(self, event: Event, values: Mapping[str, float]) -> None:
        prefix = f"after {event['name']}/" if "name" in event else ""
        step = event.get("round", self._job.experiment.rounds)
        for key, value in values.items():
            self._writer.add_scalar(prefix + key, value, step)
        self._writer.flush()


class _MLflow(AbstractContextManager["_MLflow"]):
    def __init__(self, job: Job, report: Report) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # it reads this when it is imported
        self._mlflow = import_extra("mlflow", "mlflow", "log.mlflow")
        self._job = job
        self._report = report
        self._run = ""

    def start(self, done: int) -> None:
        try:
            self._open()
        except Exception as error:
            raise InputError(f"log.mlflow cannot start a run: {explain(error)}") from error

    def log(self, event: Event, values: Mapping[str, float]) -> None:
        if self._run and "round" in event:
            with self._dispensable():
                self._metrics(values, event["round"])

    def __exit__(self, error_type: type[BaseException] | None, *_details: object) -> None:
        if not self._run:
            return
        with self._dispensable():
            summary = None if error_type else self._job.folder.completed_summary()
            if summary:
                keys = presenter_of(summary.task).scores
                released = {f"released/{key}": summary.value(key) for key in keys}
                self._metrics(released, summary.rounds)
            stopped = "KILLED" if error_type is KeyboardInterrupt else "FAILED"
            self._client.set_terminated(self._run, stopped if error_type else "FINISHED")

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
