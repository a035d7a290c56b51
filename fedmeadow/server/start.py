"""The model of round 0."""

import numpy as np

from fedmeadow.common.arrays import Array, Arrays, unnest, without
from fedmeadow.common.config.settings import CLOSED_FORM
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import HEAD, OFFSET
from fedmeadow.common.models.pretrained import has_own_weights, initial_model
from fedmeadow.common.models.spec import fitting_step, is_fitted_from_sums
from fedmeadow.common.notices import Notices
from fedmeadow.server.grids.packing import PackingGrid
from fedmeadow.strategies.components.heads.class_floor import SumsByClass
from fedmeadow.strategies.components.heads.head_tools import with_head
from fedmeadow.strategies.components.heads.staged_head import chosen_stages
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part
from fedmeadow.strategies.defaults import careful_options
from fedmeadow.strategies.privacy.server_budget import NO_BUDGET, ServerBudget
from fedmeadow.strategies.registry import make_part, make_parts
from fedmeadow.strategies.rounds.context import RoundContext
from fedmeadow.strategies.rounds.method_clients import MethodClients
from fedmeadow.strategies.rounds.queries import Queries

_AT_START = "At the start: "
_SOFTENING = 0.5  # the closed form is too sure of itself to train on from
_UNLIKELY = -20.0  # the logit of a class that nobody trains on


def starting_model(
    clients: PackingGrid, notices: Notices, budget: ServerBudget = NO_BUDGET
) -> Arrays:
    """Return the arrays of round 0, with a closed-form head if `model.head` asks for one."""
    federation = clients.federation()
    experiment = federation.experiment
    asked = experiment.model
    model = initial_model(experiment, federation.spec)
    if has_own_weights(asked):
        notices.note(
            "The model's own weights are taken as trained, so it has the defaults of a pre-trained "
            "start. For those of a random start, set model.pretrained = false."
        )
    notices.note(*federation.spec.modality.settings.start_notes(asked))
    names = clients.client_names()
    quorum = experiment.faults.quorum
    context = RoundContext([], clients, timeout=clients.deadline, quorum=quorum, budget=budget)
    parts = make_parts(experiment.method, experiment.options)
    if asked.features == "stages":
        _check_stages(federation, parts, notices)
    step = fitting_step(experiment)
    if step:
        model = _with_fitted_backbone(
            step, model, Queries(context, names, notices, prefix=_AT_START)
        )
    elif asked.tune == "head" and not (asked.is_pretrained or is_fitted_from_sums(asked)):
        notices.note(
            'model.tune = "head" freezes a random backbone. Did you mean to set model.pretrained?'
        )
    if asked.head == "random":
        return model
    is_refitted = any(part.declares.fits_head and part.declares.finish_only for part in parts)
    if is_refitted and not experiment.rounds:  # the finish would make the same query
        return model
    able = {node: name for node, name in names.items() if federation.limits[name] == 1}
    lda = make_part(CLOSED_FORM, {"secure": asked.head_secure, "min-count": asked.head_min_count})
    lda.companions = parts  # for a robust rule; since it is not among them, it reads no stages
    for other in parts:
        reason = lda.objects_to(other)
        if reason:
            raise InputError(f"model.head-secure cannot be used with '{other.name}': {reason}.")
    needed = 2 if asked.head_secure is True else 1
    if len(able) < needed:
        raise InputError(
            f'model.head = "lda" needs {needed} or more clients that run the whole model. Set it '
            'to "random".'
        )
    lda.meet(federation)
    queries = Queries(context, able, notices, prefix=_AT_START)
    fitted = lda.finish(model, MethodClients(queries, lda))
    assert fitted is not None
    if fitted is model:
        notices.caveat(
            'model.head = "lda" could not fit a head, so training began from a random one.'
        )
    head = _trainable_head(fitted, trained_on=federation.class_counts("train") > 0)
    return with_head(without((OFFSET,), fitted), head)


def _check_stages(federation: FederationInfo, parts: list[Part], notices: Notices) -> None:
    """Refuse a backbone without stages before it is trained, and say if nothing will read them."""
    if not any(isinstance(part, SumsByClass) and part.may_read_stages for part in parts):
        notices.note('model.features = "stages" has no effect unless lda or ridge fits the head.')
        return
    for name in federation.experiment.model.names:
        chosen_stages(federation, federation.spec.variant(name))


def _with_fitted_backbone(name: str, model: Arrays, queries: Queries) -> Arrays:
    """Run the step of this name, as privately as the user asked for any head."""
    federation = queries.context.federation
    step = make_part(name, careful_options(federation.experiment.options))
    step.seed = federation.experiment.seed
    step.meet(federation)
    fitted = step.finish(model, MethodClients(queries, step))
    assert fitted is not None
    return fitted


def _trainable_head(fitted: Arrays, trained_on: Array) -> Arrays:
    """Return a fitted head to train on from.

    What all rows share is taken out: it changes no softmax, but would swamp the logits in half
    precision.
    """
    head = unnest(HEAD, fitted)
    held = np.isfinite(fitted.get(OFFSET, head["bias"]))
    centred = {name: _SOFTENING * (rows - rows[held].mean(0)) for name, rows in head.items()}
    centred["weight"][~held] = 0
    # A class that was too small to report starts as the average one, so the rounds can learn it.
    centred["bias"][~held] = np.where(trained_on[~held], 0, _UNLIKELY)
    return centred
