"""The method `fedrep`."""

from pydantic import Field

from fedmeadow.common.config.table import Table
from fedmeadow.common.models.classifier import HEAD, to_arrays, to_tensors, trainable
from fedmeadow.common.training.plan import Trained
from fedmeadow.strategies.components.heads.head_tools import train_head
from fedmeadow.strategies.contract.declaration import ANY_TASK, Declaration
from fedmeadow.strategies.contract.part import Part, Slot
from fedmeadow.strategies.contract.views import Local, Proceed, Release


class FedRep(Part):
    """FedRep (Collins et al., 2021): a private head and a shared backbone, trained in turns."""

    name = "fedrep"
    declares = Declaration(
        tasks=ANY_TASK,
        why_not_private="its only scores are those of the clients' own models, which are withheld",
        predicts_locally=True,
        withholds=(HEAD,),
        needs_trained_backbone="its heads are private, so nothing is shared",
    )
    slots = frozenset({Slot.HEAD, Slot.PERSONAL})
    keeps_state = True

    class Options(Table):
        head_epochs: int = Field(10, ge=1)
        """The epochs in which a client trains its head, before the backbone."""

    options: Options

    def train(self, local: Local, proceed: Proceed) -> Trained:
        self._fit_own_head(local)
        local.plan.groups = [trainable(local.model.backbone)]
        trained = proceed()
        local.private.update(to_arrays(local.model.head.state_dict()))
        return trained

    def personalise(self, local: Local, release: Release) -> None:
        local.model.adopt(release.trained)
        self._fit_own_head(local)  # the backbone has moved since this client's last round

    def _fit_own_head(self, local: Local) -> None:
        if local.private:
            local.model.head.load_state_dict(to_tensors(local.private))
        train_head(local, self.options.head_epochs)
