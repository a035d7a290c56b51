"""Which parts can work together and in an experiment, and what follows from a set of them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations
from typing import Any, TypeVar

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import HEAD
from fedmeadow.strategies.contract.part import Part, Slot, overrides
from fedmeadow.strategies.contract.roles import Instrument, SubModelPolicy, policy_of, trains_alone

T = TypeVar("T")

# These hooks run only if their part claims the slots.
_SLOTS_OF_HOOKS = {
    "make_reducer": [Slot.WEIGHTS, Slot.COMBINE],
    "coefficients": [Slot.WEIGHTS],
    "combine": [Slot.COMBINE],
    "step": [Slot.STEP],
    "personalise": [Slot.PERSONAL],
    "keeps_local": [Slot.PERSONAL],
    "encode": [Slot.ENCODING],
    "decode": [Slot.ENCODING],
}
_FLAGS_OF_HOOKS = {
    "coefficients": "needs_cohort",
    "combine": "needs_cohort",
    "keeps_local": "keeps_state",
}
# A part that overrides the second is asked for the first, slot or no slot.
_IN_PLACE_OF_SLOT = {"coefficients": "weight", "personalise": "personalises"}


def check_composition(parts: Sequence[Part]) -> None:
    """Raise InputError if two parts conflict, or if one has a hook that would never run."""
    for part in parts:
        check_claims(part)
    for first, second in combinations(parts, 2):
        if first.name == second.name:
            raise InputError(f"The method '{first.name}' is named twice.")
        reason = conflict(first, second)
        if reason:
            raise InputError(
                f"'{first.name}' and '{second.name}' cannot be combined: {reason}. Choose one."
            )


def conflict(first: Part, second: Part) -> str | None:
    """Return why these two parts cannot work together, or None if they can."""
    reasons = [first.objects_to(second), second.objects_to(first)]
    reasons += sorted(f"both set {slot.value}" for slot in first.slots & second.slots)
    for part, other in ((first, second), (second, first)):
        if overrides(part, "make_reducer") and isinstance(other, SubModelPolicy):
            reasons.append(f"the reducer of '{part.name}' needs whole models")
        if Slot.ENCODING in part.slots and trains_alone(other):
            reasons.append("clients that train alone send no update to encode")
        if overrides(part, "keeps_local") and _needs_shared_model(other):
            reasons.append(f"the clients keep arrays to themselves that '{other.name}' needs")
    return next(filter(None, reasons), None)


def _needs_shared_model(part: Part) -> bool:
    """Return whether the part runs, cuts or sends statistics of the whole global model."""
    declared = part.declares
    if declared.fits_head or declared.uses_proxy or declared.pools_data:
        return True
    return isinstance(part, Instrument | SubModelPolicy) or overrides(part, "expects")


def check_claims(part: Part) -> None:
    """Raise InputError if the part defines a hook without the slot or the flag that it needs."""
    for hook, slots in _SLOTS_OF_HOOKS.items():
        if not overrides(part, hook):
            continue
        cures = []
        excused = hook in _IN_PLACE_OF_SLOT and overrides(part, _IN_PLACE_OF_SLOT[hook])
        if not (excused or _may_claim(part, hook, "slots", set(slots).issubset)):
            cures.append(f"add {' and '.join(f'Slot.{slot.name}' for slot in slots)} to `slots`")
        flag = _FLAGS_OF_HOOKS.get(hook)
        if flag and not _may_claim(part, hook, flag, bool):
            cures.append(f"set `{flag} = True`")
        if cures:
            raise InputError(
                f"The method '{part.name}' defines `{hook}`, which would never run. In "
                f"{type(part).__name__}, {' and '.join(cures)}."
            )


def _may_claim(part: Part, hook: str, attribute: str, claims: Callable[[Any], bool]) -> bool:
    """Return whether the claim is made, or is off on purpose: by an option, or in a subclass."""
    if attribute in vars(part):
        return True
    author = next(kind for kind in type(part).__mro__ if hook in vars(kind))
    values = (getattr(kind, attribute, ()) for kind in (type(part), author))
    return any(hasattr(value, "__get__") or claims(value) for value in values)  # a property


def check_needs(parts: Sequence[Part], experiment: Experiment, real: bool = False) -> None:
    """Raise InputError unless the methods suit the experiment, and it suits them."""
    if not (policy_of(parts) or experiment.model.is_uniform):
        raise InputError(
            "model.name and model.widths give the clients different or narrow models. Add "
            "'heterofl' or 'fedrolex' to the method."
        )
    for part in parts:
        unmet = _unmet_need(part, experiment, real)
        if unmet:
            raise InputError(f"'{part.name}' {unmet}.")
        part.require(experiment, real)


def _unmet_need(part: Part, experiment: Experiment, real: bool) -> str | None:
    """Return what the part declares and the experiment denies, as the rest of a sentence."""
    declared = part.declares
    model = experiment.model
    optimiser = experiment.train.optimiser
    kind = experiment.data.kind
    if declared.needs_images and kind not in ("auto", "images"):
        return f'needs images, and data.kind is "{kind}". Leave it out of the method'
    single = needs_single_updates(part)
    if single and experiment.privacy.secure:
        return f"cannot be used with privacy.secure: {single}, and the server gets only sums"
    if Slot.ENCODING in part.slots and experiment.privacy.epsilon:
        return "cannot be used with privacy.epsilon: it would encode an update before its noise"
    if declared.pools_data and real:
        return "pools all data, so it runs in simulation only"
    if declared.needs_sgd and optimiser != "sgd":
        return (
            f'cannot be used with train.optimiser = "{optimiser}": {declared.needs_sgd}, which '
            "holds only for SGD"
        )
    if Slot.LOSS in part.slots and experiment.train.loss:
        return "sets the loss itself, so it cannot be used with train.loss"
    if declared.needs_one_architecture and len(set(model.names)) > 1:
        return "fixes one classifier for one architecture's features, and model.name lists several"
    reason = declared.needs_trained_backbone
    if reason and model.tune == "head":
        return f'cannot be used with model.tune = "head": {reason}'
    if reason and "linear" in model.names:
        return f"cannot be used with 'linear', which has no backbone: {reason}"
    return None


def needs_single_updates(part: Part) -> str | None:
    """Return why sums are not enough for this method, or None if they are."""
    if part.declares.pools_data:
        return "it pools all data at one client"
    if isinstance(part, SubModelPolicy):
        return "its clients train different models, so a part of one may be a single client's"
    if Slot.ENCODING in part.slots:
        return "each client's update must be decoded by itself"
    if overrides(part, "make_reducer"):
        return "it must compare the clients' updates with each other"
    if part.needs_cohort:
        return "it weighs each update by what the other clients sent"
    if part.declares.reads_models:
        return "it reads each client's model"
    if overrides(part, "check"):
        return "it checks what each client reports"
    if overrides(part, "weight") and not part.declares.weighs_at_client:
        return "it weighs each update on the server"
    return None


def in_order(parts: Sequence[Part]) -> list[Part]:
    """Return the parts with the sub-model policy first and the instruments last."""

    def place(part: Part) -> tuple[bool, bool]:
        return isinstance(part, Instrument), not isinstance(part, SubModelPolicy)

    return sorted(parts, key=place)


def has_global_head(parts: Sequence[Part], finished: bool) -> bool:
    """Return whether a whole global model exists: as trained, or after the finishes."""
    if any(overrides(part, "keeps_local") for part in parts):
        return False
    private = any(HEAD.startswith(part.declares.withholds) for part in parts)
    return not private or (finished and any(part.declares.fits_head for part in parts))


def shared_arrays(parts: Sequence[Part], model: Mapping[str, T]) -> dict[str, T]:
    """Return the model's arrays that no part withholds or keeps local."""
    local = local_names(parts, model)
    return {name: array for name, array in model.items() if name not in local}


def local_names(parts: Sequence[Part], names: Collection[str]) -> set[str]:
    """Return those of a model's arrays that stay at the clients."""
    withheld = tuple(prefix for part in parts for prefix in part.declares.withholds)
    kept = {name for part in parts for name in part.keeps_local(names)}
    return {name for name in names if name in kept or name.startswith(withheld)}


def encoder_of(parts: Sequence[Part]) -> Part | None:
    """Return the part that encodes the clients' updates, if there is one."""
    return next((part for part in parts if Slot.ENCODING in part.slots), None)
