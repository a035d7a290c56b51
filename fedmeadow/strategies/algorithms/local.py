"""The reference without federation: each client trains alone, from the common start."""

from fedmeadow.common.models.classifier import to_tensors
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed, Release


class LocalOnly(Part):
    name = "local"
    slots = frozenset({Slot.HEAD, Slot.PERSONAL, Slot.WEIGHTS, Slot.COMBINE, Slot.STEP})
    keeps_state = True

    def withholds(self, name: str) -> bool:
        return True

    def objects_to(self, other: Part) -> str | None:
        return "clients that train alone share no backbone" if other.fits_head else None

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
