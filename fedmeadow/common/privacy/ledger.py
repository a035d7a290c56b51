"""What has been spent of each run's budget. Every client keeps its own, and so does the server."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import PrivacyError
from fedmeadow.common.privacy.accountant import Gaussian, accounting_library, epsilon_of
from fedmeadow.common.privacy.budget import ROUND, SIZE, Budget
from fedmeadow.common.privacy.noise import with_noise
from fedmeadow.common.storage import Format, write_bytes

LEDGER_FILE = "privacy-ledger.json"
SIMULATION = "simulation"  # in place of a run's name
_LEDGER = Format("privacy ledger", 1)
_ANSWER = Format("private answer", 1)


class Spent(BaseModel, frozen=True):
    """How often a run has paid for one kind of request, and with which noise."""

    times: int
    each: Gaussian
    request: str  # what names the latest


class Account(BaseModel, frozen=True):
    """One run's budget, and what has been spent of it."""

    budget: Budget
    spent: dict[str, Spent] = {}  # on rounds, and on each question
    epsilon: float = 0.0  # so far
    size: int = 0  # the client's number of units with noise, once DP-SGD has needed it
    # False in the account of an earlier release, whose run goes on as it began.
    declared: bool = False


class _Accounts(BaseModel):
    format: int
    runs: dict[str, Account]


@dataclass(frozen=True)
class PrivacyLedger:
    """One run's view of the ledger in a folder.

    One file holds all of a site's runs, so that tidying up a run's folder forgets nothing.
    """

    folder: Path
    run: str
    budget: Budget
    limit: float = math.inf  # on the sum of all runs' epsilons

    def account(self) -> Account:
        """Return this run's account, or raise PrivacyError if the run may not go on."""
        return self._admit(_read(self._file))

    def has_spent(self) -> bool:
        """Say whether the run has spent any privacy budget here. Without a budget it has not.

        Raises:
            InputError: The site cannot account for that budget, or its `limit` does not allow it.
        """
        if not self.budget.epsilon:
            return False
        accounting_library()
        return bool(self.account().spent)

    def spend(
        self, kind: str, each: Gaussian, request: str, make: Callable[[], Arrays], keep: Path | None
    ) -> Arrays:
        """Return the noisy answer that `make` gives. It is in the ledger before it can leave.

        The latest stays in the folder `keep`: to send it again tells nothing new, and is free.
        """
        kept = keep and keep / f"private-{kind}.safetensors"
        with self._locked() as accounts:
            before = self._admit(accounts).spent.get(kind, Spent(times=0, each=each, request=""))
            if kept and before.request == request and kept.exists():
                answer, details = _ANSWER.read(kept)
                if details["request"] == request:
                    return answer
            self._check_left(kind, before, each)
            answer = make()
            if kept:
                _ANSWER.write(kept, answer, {"request": request}, private=True)
            self._write(accounts, kind, Spent(times=before.times + 1, each=each, request=request))
        return answer

    def noisy_size(self, units: int) -> int:
        """Return the number of `units` with noise. It is drawn once, and holds for the whole run.

        It is never less than the noise's deviation, below which a count says nothing.
        """
        with self._locked() as accounts:
            account = self._admit(accounts)
            if account.size:
                return account.size
            if ROUND in account.spent:
                raise PrivacyError(
                    "An earlier release began this run and left no budget for the site's size, "
                    "and the site has lost the run's sent.jsonl. Restore it."
                )
            each = self.budget.size()
            noisy = float(with_noise(np.array(units), each.noise_multiplier))
            size = max(round(noisy), math.ceil(each.noise_multiplier))
            accounts.runs[self.run] = account.model_copy(update={"size": size})
            self._write(accounts, SIZE, Spent(times=1, each=each, request=SIZE))
        return size

    def open(self) -> None:
        """Enter the run in the server's ledger, before anything is spent."""
        with self._locked() as accounts:
            accounts.runs[self.run] = self._admit(accounts)
            self._store(accounts)

    def enter(self, kind: str, spent: Spent) -> None:
        """Record in the server's ledger what the client with the most turns has spent."""
        with self._locked() as accounts:
            self._write(accounts, kind, spent)

    def _admit(self, accounts: _Accounts) -> Account:
        account = accounts.runs.get(self.run, Account(budget=self.budget, declared=True))
        if account.budget != self.budget:
            raise PrivacyError(
                "The privacy budget was laid out when this run began, and the rounds, the heads or "
                "[privacy] have changed since."
            )
        if self.limit < math.inf:
            self._check_limit(accounts)
        return account

    def _check_limit(self, accounts: _Accounts) -> None:
        # Whole budgets, which add up however a server chooses the runs and when to stop them.
        budgets = [account.budget for run, account in accounts.runs.items() if run != self.run]
        others = math.fsum(budget.example_epsilon for budget in budgets)
        cost = self.budget.example_epsilon
        if others + cost <= self.limit * (1 + 1e-9):
            return
        earlier = f", and its earlier runs took {others:g}" if others else ""
        asked = f"privacy.epsilon = {self.budget.epsilon:g}"
        if self.budget.unit == "client":
            asked += f" for the site as a whole, which is {cost:g} for one of its examples"
        raise PrivacyError(
            f"The site's --max-epsilon allows {self.limit:g} in all{earlier}. The experiment has "
            f"{asked}."
        )

    def _check_left(self, kind: str, before: Spent, each: Gaussian) -> None:
        if (before.each.steps, before.each.rate) != (each.steps, each.rate):
            raise PrivacyError("The batches or the epochs have changed since this run began.")
        allowed = self.budget.allows(kind)
        if before.times >= allowed:
            task = "rounds" if kind == ROUND else "closed-form heads"
            raise PrivacyError(
                f"This run's privacy budget for {task} is spent: it allows {allowed}. Only a new "
                "run has a new budget."
            )

    @property
    def _file(self) -> Path:
        return self.folder / LEDGER_FILE

    @contextmanager
    def _locked(self) -> Iterator[_Accounts]:
        """Yield the accounts under a lock. A process that hung may wake beside its successor."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".privacy-ledger.lock"):
            yield _read(self._file)

    def _write(self, accounts: _Accounts, kind: str, latest: Spent) -> None:
        account = self._admit(accounts)
        spent = account.spent | {kind: latest}
        used = (entry.each.repeated(entry.times) for entry in spent.values())
        # The noise was made for the budget, so more than that is the accountant's rounding.
        epsilon = min(epsilon_of(used, self.budget.delta), self.budget.epsilon)
        accounts.runs[self.run] = account.model_copy(update={"spent": spent, "epsilon": epsilon})
        self._store(accounts)

    def _store(self, accounts: _Accounts) -> None:
        write_bytes(self._file, accounts.model_dump_json(indent=2).encode(), private=True)


def run_in(folder: Path) -> str:
    """Return the name of the one run in a server's ledger, or "" if there is none."""
    return next(iter(_read(folder / LEDGER_FILE).runs), "")


def account_in(folder: Path) -> Account | None:
    """Return the account of the one run in a server's ledger, if the run has begun."""
    return next(iter(_read(folder / LEDGER_FILE).runs.values()), None)


def _read(file: Path) -> _Accounts:
    if not file.exists():
        return _Accounts(format=_LEDGER.version, runs={})
    try:
        accounts = _Accounts.model_validate_json(file.read_bytes())
    except ValidationError:
        raise _LEDGER.damaged(file, "what was spent cannot be read") from None
    _LEDGER.check_version(file, accounts.format)
    return accounts
