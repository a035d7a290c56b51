"""The method `local`."""

from fedmeadow.common.models.classifier import to_tensors
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed, Release

_EVERY_ARRAY = ""  # the prefix of all names


class LocalOnly(Part):
    """The reference without federation: each client trains alone, from the common start."""

    name = "local"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="its only scores are those of the clients' own models, which are withheld",
        withholds=(_EVERY_ARRAY,),
    )
    slots = frozenset({Slot.HEAD, Slot.PERSONAL, Slot.WEIGHTS, Slot.COMBINE, Slot.STEP})
    keeps_state = True

    def objects_to(self, other: Part) -> str | None:
        return "clients that train alone share no backbone" if other.declares.fits_head else None

    def train(self, local: Local, proceed: Proceed) -> Trained:
        self._restore(local)
        trained = proceed()
        local.private.update(local.model.arrays())
        return trained

    def personalise(self, local: Local, release: Release) -> None:
        self._restore(local)

    def _restore(self, local: Local) -> None:
        if local.private:
            local.model.load_state_dict(to_tensors(local.private))
