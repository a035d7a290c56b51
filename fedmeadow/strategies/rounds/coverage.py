"""What follows when a result lacks some clients: it fails, or it carries a caveat."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fedmeadow.common.arrays import Array, Arrays
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.errors import RunError
from fedmeadow.common.models.classifier import OFFSET
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.text import list_failures, some
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.rounds.exchange import Attendance

GO_ON = "To go on without {}, set faults.allow-missing = true."


def lost_classes(
    federation: FederationInfo,
    present: Iterable[str],
    missing: Iterable[str],
    split: str,
    least: int = 1,
    total: Array | None = None,
) -> list[str]:
    """The classes of which only `missing` clients hold `least` examples or more in `split`.

    Where the clients' counts are hidden, only the `total` of those present can tell.
    """
    if federation.hidden:
        lacked = [] if total is None else (total == 0) & (federation.class_counts(split) >= least)
        return [federation.spec.cells[label] for label in np.flatnonzero(lacked)]

    def held(clients: Iterable[str], if_unknown: Collection[int]) -> set[int]:
        classes: set[int] = set()
        for client in clients:
            own = getattr(federation.counts[client], split) if client in federation.counts else None
            classes.update(if_unknown if own is None else (c for c in own if own[c] >= least))
        return classes

    names = federation.spec.cells
    lost = held(missing, range(len(names))) - held(present, ())
    return [names[label] for label in sorted(lost)]


def _sunk_below_floor(
    federation: FederationInfo, attendance: Attendance, small: Array
) -> list[str]:
    """Return the `small` classes that the missing clients may have kept above the floor."""
    everyones = federation.class_counts("train")
    present = attendance.held
    if present is None:
        present = federation.class_counts("train", attendance.used)
    sunk = small & (present < everyones) & (everyones >= FLOOR)
    return [federation.spec.cells[label] for label in np.flatnonzero(sunk)]


def require_classes(
    federation: FederationInfo | None,
    task: str,
    attendance: Attendance,
    split: str,
    least: int = 1,
    small: Array | None = None,
) -> str:
    """Fail if `task` would lose a class, unless the user allows it. Then return what to add.

    `small` marks the classes that the clients who answered hold, but too few of for a total.
    """
    failures = attendance.failures
    if not (federation and failures):
        return ""
    lacked = lost_classes(federation, attendance.used, failures, split, least, attendance.held)
    if small is not None:
        lacked += _sunk_below_floor(federation, attendance, small)
    lost = some(lacked, 10)
    if not lost:
        return ""
    if not federation.experiment.faults.allow_missing:
        who = some(sorted(failures))
        raise RunError(
            f"Without {who}, {task} would lose the classes {lost}. {list_failures(failures)}. "
            f"Bring {who} back and resume the run. {GO_ON.format(who)}"
        )
    return f" It lacks the classes {lost}."


def unscored_clients(
    federation: FederationInfo,
    variant: ModelSpec | None,
    missing: Mapping[str, str],
    tested: Array | None,
) -> tuple[list[str], list[str]]:
    """Whom the final scores of `variant` leave out, and the caveat that says so, if any."""
    reasons = {
        name: "it does not run a model so wide"
        for name in federation.limits
        if variant and not federation.can_run(name, variant)
    }
    for name, counts in federation.counts.items():
        if counts.test and not counts.train:  # it is never asked for anything
            reasons[name] = "it has test examples, but no training examples"
    if federation.hidden:
        reasons |= dict.fromkeys(federation.idle, "it has no training examples")
    reasons = reasons | dict(missing)
    if not reasons:
        return [], []
    scored = federation.limits.keys() - reasons.keys()
    lost = some(lost_classes(federation, scored, reasons, "test", total=tested), 10)
    return sorted(reasons), [
        f"The scores cover {len(scored)} of {len(scored) + len(reasons)} clients, and leave out "
        f"{list_failures(reasons)}." + (f" The classes {lost} are not tested." if lost else "")
    ]


def uncounted(federation: FederationInfo) -> Iterator[str]:
    away = some(sorted(federation.limits.keys() - federation.counts.keys()))
    if away and not federation.hidden:
        yield f"The counts of classes leave out {away}, absent when the run resumed."


def never_predicted(federation: FederationInfo, model: Arrays) -> Iterator[str]:
    masked = np.flatnonzero(np.isinf(model.get(OFFSET, ())))
    held = masked[federation.class_counts("train")[masked] > 0]
    names = some((federation.spec.classes[label] for label in held), 10)
    if names:
        yield (
            f"The model never predicts {names}: the clients that hold them did not report them to "
            "the finish."
        )


@dataclass(frozen=True)
class Coverage:
    """The rule for a query. One that is not `decisive` only serves a round's score."""

    federation: FederationInfo | None
    quorum: float
    disclose: Callable[[str], None]
    decisive: bool = True

    def require(
        self, task: str, attendance: Attendance, least: int = 1, small: Array | None = None
    ) -> None:
        attendance.require(task, self.quorum)
        if attendance.failures:
            federation = self.federation if self.decisive else None
            lost = require_classes(federation, task, attendance, "train", least, small)
            self.disclose(
                f"Only {len(attendance.used)} of {len(attendance.asked)} clients answered {task}. "
                f"Missing is {list_failures(attendance.failures)}.{lost}"
            )
