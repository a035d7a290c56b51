"""What a run must disclose at its end. It is part of the checkpoint, so it survives a resume."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy

from pydantic import BaseModel

from fedmeadow.common.notices import Notice, Notices, Severity
from fedmeadow.common.tasks.summary import Outlier

ABSENT = "it was absent when the cohort was drawn"
_FEWEST_FAR = 3  # rounds


class Missed(BaseModel, frozen=True):
    """How often a client's update was missing from a round, and why."""

    rounds: int  # in which this client was to train, and its update was not used
    reason: str  # the latest


class Distant(BaseModel, frozen=True):
    """How often a client's update lay far from the others', where the updates were compared."""

    rounds: int = 0  # in which this client took part
    far: int = 0  # in which its update lay far from the others'
    ratio: float = 0.0  # the sum, over those, of its distance over the median client's


class Ledger(BaseModel):
    """The notes, the caveats and the clients' faults that a run has gathered so far."""

    notes: list[str] = []
    caveats: list[str] = []  # what changes the model, or the meaning of a score
    missed: dict[str, Missed] = {}
    distant: dict[str, Distant] = {}

    def notices(self, listener: Callable[[Notice], None] | None = None) -> Notices:
        """Return a collector that begins with the caveats and the notes so far."""
        caveats = [Notice(text, Severity.CAVEAT) for text in self.caveats]
        return Notices([*caveats, *map(Notice, self.notes)], listener)

    def keep(self, notice: Notice) -> None:
        """Store a notice, as a caveat or else as a note."""
        texts = self.caveats if notice.severity is Severity.CAVEAT else self.notes
        texts.append(notice.text)

    def count_round(self, failures: Mapping[str, str], passed_over: Iterable[str] = ()) -> None:
        """Count a missed round for each client that failed in it or was passed over."""
        for name, reason in (dict.fromkeys(passed_over, ABSENT) | dict(failures)).items():
            before = self.missed[name].rounds if name in self.missed else 0
            self.missed[name] = Missed(rounds=before + 1, reason=reason)

    def count_distances(self, clients: Iterable[str], far: Mapping[str, float]) -> None:
        """Count a round whose updates were compared. `far` has the distant clients' ratios."""
        for name in clients:
            seen = self.distant.get(name) or Distant()
            self.distant[name] = Distant(
                rounds=seen.rounds + 1,
                far=seen.far + (name in far),
                ratio=seen.ratio + far.get(name, 0.0),
            )

    def snapshot(self) -> "Ledger":
        """Return a copy that later rounds do not change."""
        return self.model_copy(update={name: copy(value) for name, value in self})

    def outliers(self) -> list[Outlier]:
        """Return the clients whose updates lay far from the rest in most of their rounds."""
        return [
            Outlier(name=name, far=seen.far, rounds=seen.rounds, ratio=seen.ratio / seen.far)
            for name, seen in sorted(self.distant.items())
            if seen.far >= _FEWEST_FAR and 2 * seen.far > seen.rounds
        ]
