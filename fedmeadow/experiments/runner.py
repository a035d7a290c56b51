"""Carries out runs where a command's options say: in a simulation, or on real sites."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import Experiment, Train, flatten
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.models.weights_file import MODEL_FORMAT, PERSONAL_FILE
from fedmeadow.common.tasks.summary import Summary
from fedmeadow.deployment.reach import Sites
from fedmeadow.launch.engines import Launch, launcher
from fedmeadow.launch.lanes import lanes
from fedmeadow.launch.objects import named_objects
from fedmeadow.server.events import Report, note_event
from fedmeadow.server.job import Job, choose_folder, plan_job
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.strategies.experiment import make_experiment, make_settings

Engine = Literal["ray", "inline"]
_MOST_JOBS = 256


class Runner:
    """Where runs take place, and who hears of their progress.

    The arguments are those of `api.run`. Those that conflict raise InputError.
    """

    def __init__(
        self,
        report: Report | None,
        engine: Engine = "ray",
        workers: int | None = None,
        ray_address: str | None = None,
        sites: Sites | None = None,
    ) -> None:
        self.report: Report = report or (lambda event: None)
        self.sites = sites or Sites()
        self.sites.check(simulated=bool(engine != "ray" or workers or ray_address))
        self._engine = engine
        self._workers = workers
        self._ray_address = ray_address
        self._launcher = partial(launcher, engine, workers, ray_address, self.report)

    def note(self, text: str) -> None:
        """Show a text to the user."""
        self.report(note_event(text))

    @contextmanager
    def launching(self, warm: bool = False) -> Iterator[Launch]:
        """Yield a function that runs a job to its end. A simulation's workers serve all jobs.

        With `warm`, the process that will host Ray starts at once.
        """
        with self._launcher(warm) as launch:
            yield partial(self.sites.launch, report=self.report) if self.sites.real else launch

    def is_inline(self, jobs: int) -> bool:
        """Say whether runs take place in this process, if `jobs` of them go on at a time."""
        return self._engine == "inline" and jobs == 1

    @contextmanager
    def side_by_side(self, jobs: int, train: Train) -> Iterator[list[Launch]]:
        """Yield `jobs` functions like that of `launching`, which may be called at the same time."""
        if not 1 <= jobs <= _MOST_JOBS:
            raise InputError(f"jobs = {jobs}: it must be from 1 to {_MOST_JOBS}.")
        if jobs > 1 and self.sites.real:
            raise InputError("Real sites serve one run at a time, so --jobs is for simulations.")
        if jobs > 1 and self._ray_address:
            raise InputError("One run fills a Ray cluster, so --jobs cannot go with --ray-address.")
        with self.launching() as launch:  # it checks the engine, and starts nothing by itself
            if jobs == 1:
                yield [launch]
                return
            with lanes(jobs, self._engine, self._workers, train, self.report) as launches:
                yield launches

    def run(
        self,
        file: Path | None,
        overrides: Mapping[str, Any],
        out: Path | None,
        resume: bool,
        tries: Experiment | None = None,
    ) -> dict[str, Any]:
        """Carry out one run, and return its summary.json. `tries` is as in `Job`."""
        if self.sites.superlink:  # the run's folder is on that machine
            tables = read_tables(file, overrides)
            wait = (make_settings if resume else make_experiment)(tables).faults.wait
            from fedmeadow.deployment.superlink.control import run_on_superlink

            link = self.sites.superlink
            return run_on_superlink(
                link, flatten(tables), str(out or ""), resume, wait, self.report, tries=tries
            )
        with ExitStack() as stack:
            launch = stack.enter_context(self.launching(warm=not self.sites.real))
            if not self.sites.real:
                overrides = stack.enter_context(named_objects(overrides, self._engine == "inline"))
            job = plan_job(file, overrides, out, resume).model_copy(update={"tries": tries})
            complete(job, launch)
        return job.folder.summary_json()


def complete(job: Job, launch: Launch) -> Summary:
    """Launch a job unless its folder shows that nothing is left to do, and return its summary."""
    summary = job.completed_summary() if job.resume else None
    if summary:
        _check_released(job.folder, summary)
    if not summary or summary.undelivered:
        launch(job)
        summary = job.completed_summary()
    if summary is None:
        raise RunError(f"The run in {job.out} ended without a result.")
    return summary


def folder_of_runs(out: Path | None, user: str) -> Path:
    """Return the folder for the several runs that `user`, such as "A comparison", makes."""
    folder = choose_folder(out)
    if folder.is_file() or RunFolder(folder).config.exists():
        raise InputError(f"{folder} is a file or a single run. {user} needs its own folder.")
    return folder


def _check_released(folder: RunFolder, summary: Summary) -> None:
    """Refuse a damaged model, which must not pass for done. A user may delete one, though."""
    files = [folder.path / model.file for model in summary.models]
    for file in filter(Path.exists, [*files, *folder.clients.glob(f"*/{PERSONAL_FILE}")]):
        try:
            MODEL_FORMAT.read(file)
        except InputError as error:
            raise InputError(
                f"{error} Delete summary.json and resume, to release it anew."
            ) from None
