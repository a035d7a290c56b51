"""The server's side of a privacy budget: the noise that it adds, and what it must not repeat."""

import math
from collections.abc import Callable
from pathlib import Path

from fedmeadow.common.arrays import Arrays, digest_of, nest
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.privacy.accountant import Gaussian, epsilon_of
from fedmeadow.common.privacy.budget import CENTRE, MOMENTS, ROUND, Budget, turns_in
from fedmeadow.common.privacy.ledger import PrivacyLedger, Spent
from fedmeadow.common.privacy.noise import with_noise
from fedmeadow.strategies.components.heads.private_head import noisy_answer


class ServerBudget:
    """The budget of a run without `privacy.epsilon`: no noise, and anything may be asked again.

    Attributes:
        is_limited: Whether a repeated or an extra request would cost privacy.
    """

    is_limited = False

    def open(self) -> None:
        """Begin the account, before anything is asked."""

    def begin_round(self, number: int) -> bool:
        """Return False if an earlier try has spent this round's share, and its result was lost."""
        return True

    def noisy_mean(self, number: int, mean: Arrays, clients: int) -> Arrays:
        """Return the mean of a round's updates, with the noise that is the server's to add."""
        return mean

    def total(
        self, question: str, model: Arrays, given: Arrays, ask: Callable[[], Arrays]
    ) -> Arrays:
        """Return the total that `ask` gets for a method's question, with the server's noise."""
        return ask()

    def epsilon(self) -> float:
        """Return a bound on what any client has spent."""
        return 0.0


class _LimitedBudget(ServerBudget):
    """DP-SGD needs nothing of it: a client sends the same noisy update again, at no cost."""

    is_limited = True

    def __init__(self, experiment: Experiment, ledger: PrivacyLedger) -> None:
        self._privacy = experiment.privacy
        self._fraction = experiment.train.fraction
        self._ledger = ledger

    def open(self) -> None:
        self._ledger.open()

    def begin_round(self, number: int) -> bool:
        latest = self._ledger.account().spent.get(ROUND)
        spent = int(latest.request) if latest else 0
        if spent > number:
            raise InputError(
                f"The privacy budget is spent up to round {spent}, and the checkpoint is of round "
                f"{number - 1}. Restore the latest checkpoint, or start a new run."
            )
        if self._privacy.unit == "client" and not self._privacy.server_adds_noise:
            self._enter_round(number)
        return spent < number

    def noisy_mean(self, number: int, mean: Arrays, clients: int) -> Arrays:
        if not self._privacy.server_adds_noise:
            return mean
        deviation = self._enter_round(number).noise_multiplier * self._privacy.clip / clients
        return {name: with_noise(step, deviation).astype(step.dtype) for name, step in mean.items()}

    def total(
        self, question: str, model: Arrays, given: Arrays, ask: Callable[[], Arrays]
    ) -> Arrays:
        """The noisy total is stored, so that a resumed run need not ask for it again."""
        mechanism = self._ledger.budget.question(question)

        def noisy() -> Arrays:
            if self._privacy.server_adds_noise:
                return noisy_answer(ask(), mechanism.noise_multiplier)
            return ask()

        asked = digest_of(nest("model/", model) | given)
        return self._ledger.spend(question, mechanism, asked, noisy, self._ledger.folder)

    def epsilon(self) -> float:
        """What the server cannot know counts in full."""
        budget = self._ledger.budget
        if budget.turns and budget.unit == "example":  # its noise follows from each one's size
            return budget.epsilon
        questions = (CENTRE, MOMENTS) if budget.heads else ()
        used = [budget.question(name).repeated(budget.heads) for name in questions]
        rounds = self._ledger.account().spent.get(ROUND)
        if rounds:
            used.append(rounds.each.repeated(rounds.times))
        return min(math.ceil(100 * epsilon_of(used, budget.delta)) / 100, budget.epsilon)

    def _enter_round(self, number: int) -> Gaussian:
        each = self._ledger.budget.round()
        times = turns_in(number, self._fraction)
        self._ledger.enter(ROUND, Spent(times=times, each=each, request=str(number)))
        return each


NO_BUDGET = ServerBudget()


def server_budget(experiment: Experiment, folder: Path, run: str) -> ServerBudget:
    """Return the budget of the run that has this name and keeps its ledger in `folder`."""
    if not experiment.privacy.epsilon:
        return NO_BUDGET
    return _LimitedBudget(experiment, PrivacyLedger(folder, run, Budget.of(experiment)))
