"""Whether a model treats the examples of a batch one by one, as a bound on each one needs."""

from torch import Tensor

from fedmeadow.common.errors import PrivacyError
from fedmeadow.common.models.classifier import Classifier

_CLOSE = 0.01  # a GPU may compute in TF32, and by another algorithm for each size of batch


def probes_for(model: Classifier) -> Tensor:
    """Return a few made-up inputs, on the model's device."""
    device = next(model.head.parameters()).device
    return model.inputs.probes().to(device)


def require_separate(model: Classifier) -> None:
    probes = probes_for(model)
    together = model.extract(probes)
    for row, probe in enumerate(probes.split(1)):
        if (model.extract(probe)[0] - together[row]).norm() > _CLOSE * together[row].norm():
            raise PrivacyError(
                f"model.name = '{model.spec.architecture}' cannot be used with privacy.epsilon: "
                "its features of one example depend on the rest of the batch, as with a BatchNorm "
                "that keeps no running statistics."
            )
