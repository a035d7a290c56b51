"""The Python API."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fedmeadow.common.errors import InputError, RunError, suggest
from fedmeadow.server.events import Report
from fedmeadow.server.job import plan_job

if TYPE_CHECKING:
    from fedmeadow.common.models.classifier import Classifier

__all__ = ["InputError", "RunError", "load_model", "run"]

Engine = Literal["ray", "inline"]


def run(
    experiment: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    engine: Engine = "ray",
    workers: int | None = None,
    report: Report | None = None,
) -> dict[str, Any]:
    """Run an experiment file, changed by `overrides` (dotted keys), and return its summary.

    Raises InputError before any training, and RunError if a run that started cannot finish.
    `report` is called with each progress event.
    """
    if engine not in ("ray", "inline"):
        raise InputError(f"Unknown engine '{engine}'. {suggest(engine, ['ray', 'inline'])}")
    if workers is not None and workers < 1:
        raise InputError(f"workers = {workers}: it must be at least 1.")
    file, folder = (None if path is None else Path(path) for path in (experiment, out))
    job = plan_job(file, overrides or {}, folder, resume)
    if not (job.resume and job.folder.completed_summary()):
        # Imported late, so that a mistyped key is refused without loading Flower.
        from fedmeadow.launch.engines import launch

        launch(job, engine, workers, report or (lambda _event: None))
    summary = job.folder.completed_summary()
    if summary is None:
        raise RunError(f"The run in {job.out} ended without a result.")
    return summary


def load_model(path: str | Path, *, factory: str | None = None) -> "Classifier":
    """The model in a run folder or a model file, in evaluation mode.

    It maps (N, H, W, C) pixels from 0 to 255 to logits; `model.spec` has the class names and the
    image shape. A model from your own factory loads only if you name that factory.
    """
    from fedmeadow.common.models.model_file import read_model

    return read_model(Path(path), factory)
