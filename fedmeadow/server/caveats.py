"""What a completed run must say first: whom its model lacks, and whom its scores leave out."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.models.classifier import OFFSET
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.common.text import list_failures, some
from fedmeadow.server.store.ledger import Missed
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.rounds.coverage import lost_classes


def never_trained(
    federation: FederationInfo,
    parts: Sequence[Part],
    accepted: Mapping[str, int],
    missed: Mapping[str, Missed],
) -> Iterator[str]:
    if not federation.experiment.rounds or any(part.pools_data for part in parts):
        return
    idle = [name for name in federation.limits if name not in accepted]
    lost = lost_classes(federation, accepted, idle, "train")
    # That a small share of many made-up clients is drawn is the experiment, not a fault.
    are_sites = federation.real or federation.experiment.partition.scheme == "column"
    reasons = {
        name: missed[name].reason if name in missed else "it was never drawn"
        for name in idle
        if name in missed or are_sites or lost
    }
    if reasons:
        classes = f" No round saw the classes {some(lost, 10)}." if lost else ""
        yield f"{some(sorted(reasons))} never trained. {list_failures(reasons)}.{classes}"


def missed_rounds(accepted: Mapping[str, int], missed: Mapping[str, Missed]) -> Iterator[str]:
    reasons = {
        f"{name} in {one.rounds} round{'s' * (one.rounds > 1)}": one.reason
        for name, one in missed.items()
        if name in accepted
    }
    if reasons:
        yield f"The model lacks the updates of {list_failures(reasons)}."


def never_predicted(
    federation: FederationInfo, model: Arrays, class_counts: np.ndarray
) -> Iterator[str]:
    if OFFSET in model and len(
        masked := np.flatnonzero(np.isinf(model[OFFSET]) & (class_counts > 0))
    ):
        names = some((federation.spec.classes[label] for label in masked), 10)
        yield (
            f"The model never predicts {names}: the clients that hold them did not report them to the finish."
        )


def untrained_tests(roster: Roster) -> dict[str, str]:
    """The clients that are never asked for anything, and so never scored."""
    return {
        name: "it has test examples, but no training examples"
        for name, counts in roster.counts.items()
        if counts.test and not counts.train
    }
