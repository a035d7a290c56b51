"""The settings with which a client trains for one request."""

import json

from fedmeadow.common.config.settings import Experiment, Train, validate
from fedmeadow.common.errors import ExperimentError, PrivacyError
from fedmeadow.common.protocol.messages import ROUND_SETTINGS, Request, TrainRequest
from fedmeadow.common.training.loop import learning_rate


def settings_for(experiment: Experiment, request: Request) -> Train:
    """Return the experiment's [train] at this round's rate, changed as the request asks."""
    if not isinstance(request, TrainRequest):
        # Personalisation starts afresh: the schedule's last rate may be next to nothing.
        return experiment.train
    rate = learning_rate(experiment.train, max(request.round, 1), experiment.rounds)
    scheduled = experiment.train.changed(lr=rate)
    changes = json.loads(request.settings)
    if not changes:
        return scheduled
    if experiment.privacy.epsilon:
        raise PrivacyError("The privacy budget was laid out for the experiment's own [train].")
    fixed = sorted(changes.keys() - set(ROUND_SETTINGS))
    if fixed:
        raise ExperimentError(f"A request cannot change train.{fixed[0]}.")
    return validate(Train, scheduled.model_dump() | changes, "train.")
