"""What a site allows. It holds the experiment to that, and every request too."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from fedmeadow.common.config.settings import Experiment, strictest
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol.messages import Request
from fedmeadow.strategies.registry import is_method, split_method

ANY = "*"
_DIAGNOSTICS = "diagnostics"  # it takes its `min-count` from the other methods
_SEND_BY_CLASS = ("ccvr", "lda", "creff", _DIAGNOSTICS)


def listed_methods(listed: str) -> frozenset[str]:
    names = {name.strip() for name in listed.split(",")} - {""}
    named = (one for name in names for one in split_method(name))
    return frozenset([ANY] if ANY in names else [*named, "fedavg"])  # any method trains plainly too


@dataclass(frozen=True)
class Terms:
    methods: frozenset[str]
    min_count: int
    secure: bool = False

    def check_privacy(self, experiment: Experiment) -> None:
        """Each message names its experiment anew, so each is checked."""
        if self.secure and not experiment.privacy.secure:
            raise InputError(
                "The site requires secure sums of all that it sends. Set privacy.secure = true."
            )

    def check_experiment(self, experiment: Experiment) -> None:
        self.check_privacy(experiment)
        for name in split_method(experiment.method):
            tables = experiment.options.values()
            options = (
                strictest(tables) if name == _DIAGNOSTICS else experiment.options.get(name, {})
            )
            self._check(name, options)
        if experiment.model.head == "lda":
            try:
                self._check("lda", {"min-count": experiment.model.head_min_count})
            except InputError as error:
                raise InputError(f'model.head = "lda" runs lda. {error}') from None

    def check_request(self, request: Request) -> None:
        for name, options in json.loads(request.parts).items():
            if not is_method(name):  # another spelling would run with other options
                raise InputError(f"The site has no method '{name}'.")
            if name == _DIAGNOSTICS:
                given = request.payloads.get(f"{name}/min-count", self.min_count)
                options = {"min-count": int(given)}
            self._check(name, options)

    def _check(self, name: str, options: Mapping[str, int]) -> None:
        if not {ANY, name} & self.methods:
            allowed = ", ".join(sorted(self.methods))
            raise InputError(f"The site does not allow the method '{name}', only {allowed}.")
        if name in _SEND_BY_CLASS and (least := options.get("min-count", 1)) < self.min_count:
            raise InputError(
                f"The site sends no statistics of a class with fewer than {self.min_count} "
                f"examples, and the min-count of '{name}' is {least}."
            )
