"""What a comparison is asked to run, before any of it has met an experiment."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedmeadow.analysis.ranking import is_tuning_key
from fedmeadow.common.config.file import usual_spelling
from fedmeadow.common.errors import InputError
from fedmeadow.experiments.comparison.rows import is_setting
from fedmeadow.launch.objects import named_objects
from fedmeadow.strategies.registry import split_method

MOST_RUNS = 10_000
Grid = Mapping[str, Sequence[Any]]  # the values to try, by dotted key


@dataclass(frozen=True)
class Design:
    """The arguments of `api.compare` that decide which runs there are."""

    file: Path | None
    overrides: Mapping[str, Any]
    methods: Sequence[Any]
    seeds: int = 1
    vary: Grid = field(default_factory=dict)
    tune: Grid = field(default_factory=dict)
    tune_seeds: int = 1

    @contextmanager
    def named(self, inline: bool) -> Iterator["Design"]:
        """Yield the design with each key in its usual spelling, and a name for each object.

        `inline` is whether the runs take place in this process, where they can see any object.
        """
        with ExitStack() as stack:

            def name(key: str, value: object) -> Any:
                named = named_objects({key: value}, inline, has_rivals=True)
                return stack.enter_context(named)[key]

            def name_all(grid: Grid) -> Grid:
                named = {}
                for key, values in grid.items():
                    listed = _listed(key, values)
                    names = [name(key, value) for value in listed]
                    _check_told_apart(key, listed, names)
                    named[usual_spelling(key)] = names
                return named

            yield replace(
                self,
                overrides=stack.enter_context(named_objects(self.overrides, inline)),
                methods=[name("method", method) for method in _listed("methods", self.methods)],
                vary=name_all(self.vary),
                tune=name_all(self.tune),
            )

    def check(self) -> None:
        """Raise InputError for what can be refused without loading PyTorch."""
        for key, flag in (("method", "--methods"), ("seed", "--seeds")):
            if key in self.vary or key in self.tune:
                raise InputError(f"'{key}' cannot be varied or tuned. Use {flag}.")
        for key, values in self.tune.items():
            self._check_tunable(key, values)
        if self.tune_seeds < 1:
            raise InputError(f"tune_seeds = {self.tune_seeds}: it must be at least 1.")
        settings = math.prod(map(len, self.vary.values()))
        check_count(len(self.methods) * settings * self.seeds)
        for method in self.methods:
            split_method(method)

    def _check_tunable(self, key: str, values: Sequence[Any]) -> None:
        if key in self.vary:
            raise InputError(f"'{key}' is both varied and tuned. Choose --vary or --tune.")
        if not is_tuning_key(key):
            raise InputError(
                f"'{key}' changes the problem, so tuning would choose the easiest. Use --vary."
            )
        if not is_setting(key):
            raise InputError(f"'{key}' does not change the model, so it cannot be tuned.")
        if not values:
            raise InputError(f"There is no value of '{key}' to tune among.")


def check_count(runs: int) -> None:
    """Raise InputError unless a comparison may have so many runs."""
    if not 0 < runs <= MOST_RUNS:
        raise InputError(f"This comparison has {runs:,} runs. It must have 1 to {MOST_RUNS:,}.")


def _check_told_apart(key: str, values: Sequence[Any], names: Sequence[Any]) -> None:
    """Refuse two callables with one name, since the later one would run for both."""
    first_of: dict[str, object] = {}
    for value, name in zip(values, names, strict=True):
        if callable(value) and first_of.setdefault(name, value) is not value:
            raise InputError(
                f"Two values of '{key}' cannot be told apart. If they differ, put each into a "
                "file, and name it 'module:name'."
            )


def _listed(key: str, values: object) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{key} takes a list here, as in [{values!r}].")
    return list(values)
