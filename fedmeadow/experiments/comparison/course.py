"""The course of a comparison: its trials, the runs that it reports, and its table."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedmeadow.analysis.comparison.columns import View
from fedmeadow.common.errors import InputError
from fedmeadow.experiments.comparison.choices import Choices
from fedmeadow.experiments.comparison.design import Design
from fedmeadow.experiments.comparison.planning import Plan
from fedmeadow.experiments.comparison.results import write_comparison
from fedmeadow.experiments.comparison.rows import Row, Run, check_rankable, failure_event
from fedmeadow.experiments.comparison.shards import Shard
from fedmeadow.experiments.comparison.tuning import choose
from fedmeadow.experiments.comparison.work import Work
from fedmeadow.experiments.runner import Runner, folder_of_runs


def compare(
    runner: Runner, design: Design, view: View, out: Path | None, jobs: int, shard: str | None
) -> list[dict[str, Any]]:
    """Do what `api.compare` describes."""
    part = None if shard is None else Shard.parse(shard)
    if part and out is None:
        raise InputError("The shards of a comparison need one folder. Name it with --out.")
    if part and runner.sites.real:
        raise InputError("Real sites serve one run at a time, so --shard is for simulations.")
    folder = folder_of_runs(out, "A comparison")
    with design.named(runner.is_inline(jobs)) as named:
        plan = Plan(named, folder, runner.sites.real)
        task = plan.rows[0].experiment.data.task
        check_rankable(view.score, task)
        view.check(task)
        Choices.read(folder)  # a damaged record is refused before any work
        with runner.side_by_side(jobs, plan.rows[0].experiment.train) as launches:
            work = Work(runner, launches, folder, part)
            course = _Course(runner, plan, work, folder, view.score)
            course.run_own_share(part or Shard())
            course.report_on_choices(checks_first=part is None)
        with work.claims.on_table():
            left = course.runs_left()
            if part and left:
                runner.note(
                    f"Shard {part} has done its part, and {left:,} runs are left to the others. "
                    "The last one to end writes the table."
                )
                return []
            for row in plan.rows:
                work.collect(row)
            return write_comparison(folder, plan.rows, runner.report, runner.sites.real, view)


class _Course:
    """The two stages of a command's work. A shard never waits for another.

    The runs that are known from the start are dealt out. Those that report on a choice are open to
    any shard once the trials have ended, so at least the one that ends the last trial sees them.
    """

    def __init__(
        self, runner: Runner, plan: Plan, work: Work, out: Path, score: str | None
    ) -> None:
        self._runner = runner
        self._plan = plan
        self._work = work
        self._out = out
        self._score = score

    def run_own_share(self, shard: Shard) -> None:
        """Carry out the shard's trials, and its runs of the rows that have nothing to tune."""
        rows = self._plan.rows
        trials = [run for row in rows for run in _trial_runs(row)]
        runs = [*shard.share(trials), *shard.share(_by_seed(rows))]
        self._work.check(runs)
        self._work.carry_out(runs, are_dealt=True)

    def report_on_choices(self, checks_first: bool) -> None:
        """Carry out the runs of each row whose trials have ended, until no further one's have."""
        rows = self._settle()
        while rows:
            runs = _by_seed(rows)
            if checks_first:
                self._work.check(runs)
            self._work.carry_out(runs, are_dealt=False)
            rows = self._settle()

    def runs_left(self) -> int:
        """Return how many of the runs that are known so far have not ended."""
        self._choose_where_possible()
        # A shard that has since tried a failed trial again may have made another choice.
        stored = Choices.read(self._out).rows
        for row in self._plan.rows:
            if row.choice and stored.get(row.label, row.choice).folder != row.choice.folder:
                self._plan.adopt(row, stored[row.label])
        runs = [run for row in self._plan.rows for run in (*_trial_runs(row), *row.planned)]
        return sum(not self._work.has_ended(run) for run in runs)

    def _settle(self) -> list[Row]:
        with self._work.claims.on_table():
            return self._choose_where_possible()

    def _choose_where_possible(self) -> list[Row]:
        """Make and store the choices that have become possible, and return their rows."""
        undecided = [row for row in self._plan.rows if row.trials and not row.choice]
        ready = [row for row in undecided if all(map(self._work.has_ended, _trial_runs(row)))]
        choices = {}
        for row in ready:
            for trial in row.trials:
                self._work.collect(trial)
            choice = choose(row, self._score)
            self._plan.adopt(row, choice)
            choice.folder = row.folder.name if row.folder else ""
            choices[row.label] = choice
            if not choice.values:
                reason = f"{row.label}: No trial can be chosen. {choice.trials[0].failure}"
                row.failures.append(reason)
                self._runner.report(failure_event(reason))
        if choices:
            Choices.read(self._out).write_with(self._out, choices)
        return ready


def _trial_runs(row: Row) -> list[Run]:
    return [run for trial in row.trials for run in trial.planned]


def _by_seed(rows: Iterable[Row]) -> Sequence[Run]:
    """Return the rows' runs seed by seed, so that an early stop leaves each with some result."""
    return sorted((run for row in rows for run in row.planned), key=lambda run: run.seed)
