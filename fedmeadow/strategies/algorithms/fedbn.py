"""The method `fedbn`."""

from collections.abc import Collection

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.strategies.components.static_norm import use_own_statistics
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Release

_MEAN = ".running_mean"  # by which a BatchNorm layer is known


class FedBN(Part):
    """FedBN (Li et al., 2021): each client keeps its own BatchNorm layers, and shares the rest."""

    name = "fedbn"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="its only scores are those of the clients' own models, which are withheld",
        needs_trained_backbone="the layers that it keeps apart would never change",
    )
    slots = frozenset({Slot.PERSONAL})
    keeps_state = True

    def require(self, experiment: Experiment, real: bool) -> None:
        if experiment.train.freeze_norm:
            raise InputError(
                "'fedbn' fits BatchNorm's statistics to each client. Set train.freeze-norm = false."
            )

    def begin(self, model: Arrays) -> Arrays:
        if not self.keeps_local(model):
            raise InputError(
                "'fedbn' keeps BatchNorm layers at the clients, and this model has none. Choose "
                "one that has them, such as 'convnet' with model.norm = \"batch\"."
            )
        return model

    def keeps_local(self, names: Collection[str]) -> Collection[str]:
        layers = {name.removesuffix(_MEAN) for name in names if name.endswith(_MEAN)}
        return [name for name in names if name.rpartition(".")[0] in layers]

    def personalise(self, local: Local, release: Release) -> None:
        if not local.private:  # it was never drawn, so its layers are as they began
            use_own_statistics(local)
