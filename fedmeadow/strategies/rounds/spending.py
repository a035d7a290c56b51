"""The server's side of a privacy budget: the noise that it adds, and what it must not repeat."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedmeadow.common.arrays import Arrays, digest_of, nest
from fedmeadow.common.config.privacy_table import Privacy
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.privacy.accountant import Gaussian, epsilon_of
from fedmeadow.common.privacy.budget import CENTRE, MOMENTS, ROUND, Budget, turns_in
from fedmeadow.common.privacy.ledger import PrivacyLedger, Spent
from fedmeadow.common.privacy.noise import with_noise
from fedmeadow.strategies.components.heads.private_head import noisy_answer


@dataclass(frozen=True)
class Spending:
    """DP-SGD needs nothing of it: a client sends the same noisy update again, at no cost."""

    privacy: Privacy
    fraction: float
    ledger: PrivacyLedger

    @classmethod
    def of(cls, experiment: Experiment, folder: Path, run: str) -> Self | None:
        if not experiment.privacy.epsilon:
            return None
        ledger = PrivacyLedger(folder, run, Budget.of(experiment))
        return cls(experiment.privacy, experiment.train.fraction, ledger)

    def total(
        self, question: str, model: Arrays, given: Arrays, ask: Callable[[], Arrays]
    ) -> Arrays:
        """A noisy total is stored, so that a resumed run need not ask for it again."""
        mechanism = self.ledger.budget.question(question)

        def noisy() -> Arrays:
            if self.privacy.server_adds_noise:
                return noisy_answer(ask(), mechanism.noise_multiplier)
            return ask()

        asked = digest_of(nest("model/", model) | given)
        return self.ledger.spend(question, mechanism, asked, noisy, self.ledger.folder)

    def begin_round(self, number: int) -> bool:
        """False if an earlier try has spent this round's share, and its result was lost."""
        latest = self.ledger.account().spent.get(ROUND)
        spent = int(latest.request) if latest else 0
        if spent > number:
            raise InputError(
                f"The privacy budget is spent up to round {spent}, and the checkpoint is of round "
                f"{number - 1}. Restore the latest checkpoint, or start a new run."
            )
        if self.privacy.unit == "client" and not self.privacy.server_adds_noise:
            self._enter_round(number)
        return spent < number

    def blur(self, number: int, mean: Arrays, clients: int) -> Arrays:
        """The mean of these clients' clipped updates, with the noise if that is the server's."""
        if not self.privacy.server_adds_noise:
            return mean
        deviation = self._enter_round(number).noise_multiplier * self.privacy.clip / clients
        return {name: with_noise(step, deviation).astype(step.dtype) for name, step in mean.items()}

    def epsilon(self) -> float:
        """A bound on what any client has spent. What the server cannot know counts in full."""
        budget = self.ledger.budget
        if budget.turns and budget.unit == "example":  # its noise follows from each one's size
            return budget.epsilon
        questions = (CENTRE, MOMENTS) if budget.heads else ()
        used = [budget.question(name).repeated(budget.heads) for name in questions]
        rounds = self.ledger.account().spent.get(ROUND)
        if rounds:
            used.append(rounds.each.repeated(rounds.times))
        return min(math.ceil(100 * epsilon_of(used, budget.delta)) / 100, budget.epsilon)

    def _enter_round(self, number: int) -> Gaussian:
        each = self.ledger.budget.round()
        times = turns_in(number, self.fraction)
        self.ledger.enter(ROUND, Spent(times=times, each=each, request=str(number)))
        return each
