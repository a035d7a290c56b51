"""What a run must disclose at its end. It is part of the checkpoint, so it survives a resume."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

ABSENT = "it was absent when the cohort was drawn"
_FEWEST_FAR = 3  # rounds


class Missed(BaseModel, frozen=True):
    rounds: int  # in which this client was to train, and its update was not used
    reason: str  # the latest


class Distant(BaseModel):
    """Of the rounds in which the clients' updates were compared."""

    rounds: int = 0  # in which this client took part
    far: int = 0  # in which its update lay far from the others'
    ratio: float = 0.0  # the sum, over those, of its distance over the median client's


class Ledger(BaseModel):
    notes: list[str] = []
    caveats: list[str] = []  # what changes the model, or the meaning of a score
    missed: dict[str, Missed] = {}
    distant: dict[str, Distant] = {}

    def count_round(self, failures: Mapping[str, str], passed_over: Iterable[str] = ()) -> None:
        for name, reason in (dict.fromkeys(passed_over, ABSENT) | dict(failures)).items():
            before = self.missed[name].rounds if name in self.missed else 0
            self.missed[name] = Missed(rounds=before + 1, reason=reason)

    def count_distances(self, clients: Iterable[str], far: Mapping[str, float]) -> None:
        for name in clients:
            own = self.distant.setdefault(name, Distant())
            own.rounds = own.rounds + 1
            own.far = own.far + (name in far)
            own.ratio += far.get(name, 0.0)

    def outliers(self) -> list[dict[str, Any]]:
        """The clients whose updates stayed far from the rest: in most of their rounds."""
        return [
            {"name": name, "far": own.far, "rounds": own.rounds, "ratio": own.ratio / own.far}
            for name, own in sorted(self.distant.items())
            if own.far >= _FEWEST_FAR and 2 * own.far > own.rounds
        ]
