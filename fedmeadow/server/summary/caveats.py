"""What a completed run must say first: whose updates its model lacks."""

from collections.abc import Iterator, Mapping, Sequence

from fedmeadow.common.text import list_failures, some
from fedmeadow.server.store.ledger import Missed
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part

EARLIER_ENCODING = (
    "This run keeps the encoding with which FedMeadow 0.3 began it. That may name a category of "
    "fewer than five patients, or a patient. Train anew before you share the model."
)


def never_trained(
    federation: FederationInfo,
    parts: Sequence[Part],
    accepted: Mapping[str, int],
    missed: Mapping[str, Missed],
) -> Iterator[str]:
    if not federation.experiment.rounds or any(part.declares.pools_data for part in parts):
        return
    idle = [name for name in federation.limits if name not in accepted]
    lost = federation.census.lost_cells(accepted, idle, "train")
    # That a small share of many made-up clients is drawn is the experiment, not a fault.
    reasons = {
        name: missed[name].reason if name in missed else "it was never drawn"
        for name in idle
        if name in missed or federation.has_sites or lost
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
