"""What several methods ask of an experiment, for their `require`."""

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError


def require_sgd(method: str, experiment: Experiment, reason: str) -> None:
    """Raise InputError, with the method's `reason`, unless the clients train with SGD."""
    optimiser = experiment.train.optimiser
    if optimiser != "sgd":
        raise InputError(
            f"'{method}' cannot be used with train.optimiser = \"{optimiser}\": {reason}, which "
            "holds only for SGD."
        )


def require_trained_backbone(method: str, experiment: Experiment, reason: str) -> None:
    """Raise InputError, with the method's `reason`, unless there is a backbone that trains."""
    if experiment.model.tune == "head":
        raise InputError(f"'{method}' cannot be used with model.tune = \"head\": {reason}.")
    if "linear" in experiment.model.names:
        raise InputError(
            f"'{method}' cannot be used with 'linear', which has no backbone: {reason}."
        )


def require_one_architecture(method: str, experiment: Experiment) -> None:
    """Raise InputError if the clients have different architectures."""
    if len(set(experiment.model.names)) > 1:
        raise InputError(
            f"'{method}' fixes one classifier for one architecture's features, and model.name "
            "lists several."
        )
