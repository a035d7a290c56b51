"""What a run must disclose at its end. It is part of the checkpoint, so it survives a resume."""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel

ABSENT = "it was absent when the cohort was drawn"


class Missed(BaseModel, frozen=True):
    rounds: int  # in which this client was to train, and its update was not used
    reason: str  # the latest


class Ledger(BaseModel):
    notes: list[str] = []
    caveats: list[str] = []  # what changes the model, or the meaning of a score
    missed: dict[str, Missed] = {}

    def count_round(self, failures: Mapping[str, str], passed_over: Iterable[str] = ()) -> None:
        for name, reason in (dict.fromkeys(passed_over, ABSENT) | dict(failures)).items():
            before = self.missed[name].rounds if name in self.missed else 0
            self.missed[name] = Missed(rounds=before + 1, reason=reason)
