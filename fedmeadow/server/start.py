"""The model of round 0."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fedmeadow.common.arrays import Arrays, unnest, without
from fedmeadow.common.config import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import HEAD, OFFSET
from fedmeadow.common.models.pretrained import initial_model
from fedmeadow.strategies.methods.head_tools import with_head
from fedmeadow.strategies.part import Part
from fedmeadow.strategies.queries import PartsClients, Queries
from fedmeadow.strategies.registry import make_part, make_parts

if TYPE_CHECKING:
    from fedmeadow.server.packing_grid import PackingGrid

_SOFTENING = 0.5  # the closed form is too sure of itself to train on from
_UNLIKELY = -20.0  # the logit of a class that nobody reported


def starting_model(clients: "PackingGrid", note: Callable[[str], None]) -> Arrays:
    scene = clients.scene()
    experiment = scene.experiment
    model = initial_model(experiment, scene.spec)
    if experiment.model.head == "random" or _fitted_at_once(experiment):
        return model
    able = {n: name for n, name in clients.client_names().items() if scene.limits[name] == 1}
    lda = _as_careful_as_the_finishes(experiment)
    if len(able) < (needed := 2 if lda.options.model_dump()["secure"] else 1):
        raise InputError(
            f'model.head = "lda" needs {needed} or more clients that run the whole model. Set it '
            'to "random".'
        )
    fitted = lda.finish(model, PartsClients(Queries(clients, able, clients.deadline, note), lda))
    assert fitted is not None
    return with_head(without((OFFSET,), fitted), _trainable_head(fitted))


def _fitted_at_once(experiment: Experiment) -> bool:
    """One-shot learning: without rounds, the finish makes the same query."""
    parts = make_parts(experiment.method, experiment.options)
    return not experiment.rounds and any(part.fits_head and part.finish_only for part in parts)


def _as_careful_as_the_finishes(experiment: Experiment) -> Part:
    tables = experiment.options.values()
    options = {
        "secure": any(table.get("secure", False) for table in tables),
        "min-count": max((table.get("min-count", 1) for table in tables), default=1),
    }
    return make_part("lda", options)


def _trainable_head(fitted: Arrays) -> Arrays:
    """What all rows share changes no softmax, but would swamp the logits in half precision."""
    head = unnest(HEAD, fitted)
    held = np.isfinite(fitted.get(OFFSET, head["bias"]))
    centred = {name: _SOFTENING * (rows - rows[held].mean(0)) for name, rows in head.items()}
    centred["weight"][~held], centred["bias"][~held] = 0, _UNLIKELY
    return centred
