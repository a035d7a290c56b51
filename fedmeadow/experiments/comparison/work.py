"""Carries out a comparison's runs, one after another or side by side, and reads their results."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from fedmeadow.common.config.settings import AUTO
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.privacy.modes import Need, require
from fedmeadow.experiments.comparison.rows import Row, Run, failure_event
from fedmeadow.experiments.comparison.shards import Claims, Failure, Shard, families
from fedmeadow.experiments.reuse import (
    check_current,
    check_on_sites,
    refuse_changes,
    with_shared_training,
)
from fedmeadow.experiments.runner import Runner
from fedmeadow.launch.engines import Launch
from fedmeadow.server.job import Job, plan_job

if TYPE_CHECKING:
    from fedmeadow.launch.preflight import Checked

_NO_SCORES_TO_COMPARE = (
    "With privacy.epsilon the sites send no scores, so a comparison would spend a budget on every "
    "run and rank nothing. Compare in a simulation, on data that is public."
)


class Work:
    """One command's work on a comparison's folder, which other commands may share.

    Args:
        runner: Where the runs take place.
        launches: One function for each run that may go on at a time.
        out: The comparison's folder.
        shard: The part that this command has. Without one it sees to every run, and waits for
            any that another command is at.
    """

    def __init__(
        self, runner: Runner, launches: Sequence[Launch], out: Path, shard: Shard | None
    ) -> None:
        self.claims = Claims(out)
        self._runner = runner
        self._launches = launches
        self._shard = shard
        self._checked: dict[Path, Checked | None] = {}  # by the run's folder
        self._checking = threading.Lock()  # a check seeds PyTorch's global generator

    def check(self, runs: Iterable[Run]) -> None:
        """Raise InputError for a run's bad input, or if its folder holds a run of other input."""
        idle = [run.job() for run in runs if not run.folder.is_locked()]
        for job in idle:
            self._inputs(job)

    def carry_out(self, runs: Sequence[Run], are_dealt: bool) -> None:
        """Bring these runs to their ends. One that fails is recorded, and the others go on.

        Unless they `are_dealt` to this shard alone, it leaves alone what has failed in another.
        """
        left = [run for run in runs if not run.folder.completed_summary()]
        numbers = count(1)
        queue = iter(families(left))

        def work_off(launch: Launch) -> None:
            for family in queue:
                for run in family:
                    self._attempt(run, launch, are_dealt, f"[{next(numbers)}/{len(left)}]")

        if len(self._launches) == 1:
            work_off(self._launches[0])
            return
        # On an interrupt the threads are not awaited. They end when their processes are closed.
        threads = ThreadPoolExecutor(len(self._launches))
        lanes = [threads.submit(work_off, launch) for launch in self._launches]
        threads.shutdown(wait=False)
        for lane in as_completed(lanes):
            lane.result()

    def has_ended(self, run: Run) -> bool:
        """Say whether the run was completed or has failed, in this command or in another."""
        return bool(run.folder.completed_summary() or self.claims.failure(run))

    def collect(self, row: Row) -> None:
        """Give a row the results of its runs that have ended."""
        for run in row.planned:
            summary = run.folder.completed_summary()
            failure = self.claims.failure(run)
            if summary:
                row.runs[run.seed] = run.folder, summary
                try:
                    self._check_unchanged(run)
                except InputError as error:
                    row.fail(run.seed, str(error), self._runner.report)
            elif failure:
                row.failures.append(f"{run.name}: {failure.error}")

    def _attempt(self, run: Run, launch: Launch, is_dealt: bool, position: str) -> None:
        with self.claims.on_run(run, wait=self._shard is None) as is_ours:
            if not is_ours or run.folder.completed_summary():
                return
            earlier = self.claims.failure(run)
            if self._shard and not is_dealt and earlier and earlier.shard != str(self._shard):
                return
            self.claims.forget_failure(run)
            self._runner.note(f"{position} {'Trial of ' if run.is_trial else ''}{run.name}")
            try:
                self._complete(run, launch)
            except (InputError, RunError) as error:
                self.claims.record(run, Failure(str(error), str(self._shard or "")))
                if run.is_trial:
                    self._runner.note(f"This trial failed, and so loses. {run.name}: {error}")
                else:
                    self._runner.report(failure_event(f"{run.name}: {error}"))

    def _complete(self, run: Run, launch: Launch) -> None:
        """Runs on real sites share no training, since a site keeps its state by run."""
        job = run.job()
        checked = self._inputs(job)
        launch(with_shared_training(job, checked, run.out.parents[1]) if checked else job)
        if not run.folder.completed_summary():
            raise RunError(f"The run in {run.out} ended without a result.")

    def _inputs(self, job: Job) -> "Checked | None":
        """Return what a simulated job runs with. Each job is checked once."""
        with self._checking:
            if job.out in self._checked:
                return self._checked[job.out]
            checked = None
            if self._runner.sites.real:
                require(job.experiment.privacy, Need.EXACT_TOTALS, _NO_SCORES_TO_COMPARE)
                check_on_sites(job)
            else:
                checked = check_current(job)
            self._checked[job.out] = checked
            return checked

    def _check_unchanged(self, run: Run) -> None:
        """Refuse a completed run whose data or code was edited while the comparison went on."""
        job = run.job()
        if run.is_trial and run.out not in self._checked:
            return  # its own shard has read its data, which all the others need not repeat
        checked = self._inputs(job)
        if checked and run.experiment.method == AUTO:  # its choice may not read the proxy
            checked = check_current(plan_job(None, {}, run.out, resume=True))
        if checked:
            refuse_changes(job, checked.inputs)
