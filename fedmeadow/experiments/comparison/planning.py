"""From a design to its rows: which keys each method reads, and the settings of every run."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from fedmeadow.analysis.ranking import is_chosen_among
from fedmeadow.common.config.data_table import BUILT_IN
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import AUTO, Experiment, flatten
from fedmeadow.common.errors import InputError
from fedmeadow.experiments.comparison.choices import Choice
from fedmeadow.experiments.comparison.design import MOST_RUNS, Design, Grid, check_count
from fedmeadow.experiments.comparison.rows import Row, Run, label_of, settings_read, stored_runs
from fedmeadow.strategies.experiment import make_experiment, make_settings
from fedmeadow.strategies.registry import make_parts

_HELD_OUT = 0.15
_PERSONAL_CURVE = "evaluate.personal-every"
_BLIND: dict[str, Any] = {"evaluate.sealed": "always", "evaluate.alone": False, _PERSONAL_CURVE: 0}
_TRIALS_FOLDER = "tuning"
# The trials' seeds begin so far after the first reported one that no reported run has any of them.
_TRIAL_SEEDS_AFTER = MOST_RUNS


class Plan:
    """A comparison's rows and trials. Making it checks the settings of each, and writes nothing.

    Args:
        design: What was asked for, with a name for each object.
        out: The comparison's folder.
        real: Whether it runs on real sites.

    Attributes:
        rows: Each method at each setting. One with `trials` has no runs until `adopt` gives it any.
    """

    def __init__(self, design: Design, out: Path, real: bool = False) -> None:
        design.check()
        self._design = design
        self._out = out
        self._real = real
        # A comparison that goes on keeps the defaults with which it began.
        formats = (tables.get("format") for tables in _stored_tables(out))
        version = next((version for version in formats if version in (1, 2)), None)
        self._as_before = {"format": version} if version else {}
        self._held_out = self._default_validation()
        self.rows = self._distinct_rows()
        grids = [self._grid_of(row) for row in self.rows]
        candidates = sum(math.prod(map(len, grid.values())) for grid in grids if grid)
        check_count(len(self.rows) * design.seeds + candidates * design.tune_seeds)
        for row, grid in zip(self.rows, grids, strict=True):
            if grid:
                row.trials = self._trials(row, grid)
            else:
                self._give_runs(row, {})

    def adopt(self, row: Row, choice: Choice) -> None:
        """Give a tuned row the runs that report on the values which its trials chose."""
        row.choice = choice
        if choice.values:
            self._give_runs(row, choice.values)

    def _distinct_rows(self) -> list[Row]:
        """Return one row for each combination of the varied values that a method reads."""
        design = self._design
        rows: dict[str, Row] = {}
        for method, values in product(design.methods, _combinations(design.vary)):
            experiment = self._experiment(method, values | _firsts(design.tune))
            read = settings_read(experiment)
            varied = {key: value for key, value in values.items() if key in read}
            row = Row(experiment.method, varied, experiment)
            rows.setdefault(row.label, row)
        read_by_any = {key for row in rows.values() for key in settings_read(row.experiment)}
        for verb, grid in (("varying", design.vary), ("tuning", design.tune)):
            idle = sorted(grid.keys() - read_by_any)
            if idle:
                raise InputError(
                    f"None of these methods reads '{idle[0]}', so {verb} it changes nothing."
                )
        return list(rows.values())

    def _grid_of(self, row: Row) -> Grid:
        read = settings_read(row.experiment)
        return {key: values for key, values in self._design.tune.items() if key in read}

    def _give_runs(self, row: Row, tuned: Mapping[str, Any]) -> None:
        if tuned:
            row.experiment = self._experiment(row.method, {**row.varied, **tuned})
        row.folder = self._out / _folder_name(row.method, {**row.varied, **tuned})
        first = row.experiment.seed
        earlier = [seed for seed, run in stored_runs(row.folder).items() if run.completed_summary()]
        seeds = sorted({*range(first, first + self._design.seeds), *earlier})
        row.planned = [Run.of(row.label, row.experiment, seed, row.folder) for seed in seeds]

    def _trials(self, row: Row, grid: Grid) -> list[Row]:
        """Return a row for each combination of the values. Its runs have no test examples."""
        blind = dict(_BLIND)
        if not (row.experiment.data.validation or self._has_validation_split):
            blind["data.validation"] = _HELD_OUT
        first = row.experiment.seed + _TRIAL_SEEDS_AFTER
        trials: dict[str, Row] = {}
        for values in _combinations(grid):
            experiment = self._experiment(row.method, row.varied | values | blind)
            trial = Row(row.method, row.varied | values, experiment)
            folder = self._out / _TRIALS_FOLDER / _folder_name(trial.method, trial.varied)
            trial.planned = [
                Run.of(trial.label, experiment, seed, folder, is_trial=True)
                for seed in range(first, first + self._design.tune_seeds)
            ]
            trials.setdefault(trial.label, trial)
        return list(trials.values())

    def _experiment(self, method: str, settings: Mapping[str, Any]) -> Experiment:
        tables = self._tables({**self._held_out, **settings, "method": method})
        experiment = make_experiment(tables)
        is_open = _PERSONAL_CURVE not in flatten(tables)
        if is_open and experiment.allows_personal_curve(self._real) and _trains_own(experiment):
            evaluate = experiment.evaluate
            return experiment.changed(evaluate=evaluate.changed(personal_every=evaluate.every))
        return experiment

    def _tables(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        design = self._design
        return self._as_before | read_tables(design.file, {**design.overrides, **settings})

    @cached_property
    def _first_tables(self) -> dict[str, Any]:
        """The tables with the first of each key's values, which stand for those of any run."""
        return self._tables(_firsts(self._design.vary) | _firsts(self._design.tune))

    def _default_validation(self) -> dict[str, float]:
        """Return the override that holds validation data out of the reported runs, if need be.

        A comparison that goes on keeps the share with which it began, since its rows must all
        train on the same examples.
        """
        design = self._design
        data = self._first_tables.get("data", {})
        if not isinstance(data, dict) or "validation" in data:
            return {}
        for stored in _stored_tables(self._out):
            with suppress(KeyError):
                return {"data.validation": stored["data"]["validation"]}
        chooses = any(is_chosen_among(key, bool(design.tune)) for key in design.vary)
        return {"data.validation": _HELD_OUT} if chooses and not self._has_validation_split else {}

    @cached_property
    def _has_validation_split(self) -> bool:
        """Whether the data is known to bring one. A server cannot see whether every site does."""
        if self._real or "data.source" in self._design.vary:
            return False
        experiment = make_settings(self._first_tables)
        if set(experiment.data.sources) <= set(BUILT_IN):  # none has one, and reading may download
            return False

        from fedmeadow.common.federation.pool import load_pool  # loads PyTorch

        return bool(len(load_pool(experiment).validation))


def _trains_own(experiment: Experiment) -> bool:
    """Say whether the rounds train personal models, and no option of a finish shapes those."""
    parts = make_parts(experiment.method, experiment.options) if experiment.method != AUTO else []
    trainers = [part for part in parts if part.personalises and part.keeps_state]
    return bool(trainers) and not any(part.declares.finish_options for part in parts)


def _combinations(grid: Grid) -> Iterator[dict[str, Any]]:
    for values in product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def _firsts(grid: Grid) -> dict[str, Any]:
    return {key: values[0] for key, values in grid.items()}


def _stored_tables(out: Path) -> Iterator[dict[str, Any]]:
    """Yield the settings of each reported run that the comparison's folder already holds."""
    for config in sorted(out.glob("*/seed-*/config.toml")):
        with suppress(InputError):  # a damaged run is named when its row is read
            yield read_tables(config, {})


def _folder_name(method: str, settings: Mapping[str, Any]) -> str:
    label = label_of(method, settings)
    plain = label.replace(" ", ",")
    if re.fullmatch(r"[a-z0-9+=,.-]{1,120}", plain):
        return plain
    digest = hashlib.sha256(label.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^a-z0-9+=,.-]+', '_', plain.lower())[:100]}-{digest}"
