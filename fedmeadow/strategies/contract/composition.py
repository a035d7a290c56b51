"""Which parts can work together, and what follows from a set of them."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TypeVar

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.classifier import BACKBONE, HEAD
from fedmeadow.strategies.contract.claims import check_claims
from fedmeadow.strategies.contract.part import Part, SubModelPolicy, overrides
from fedmeadow.strategies.contract.secrecy import check_secrecy

T = TypeVar("T")


def conflict(first: Part, second: Part) -> str | None:
    """Why these two cannot work together."""
    shared = sorted(f"both set {slot.value}" for slot in first.slots & second.slots)
    reasons = [first.objects_to(second), second.objects_to(first), *shared]
    for one, other in ((first, second), (second, first)):
        if overrides(one, "make_reducer") and isinstance(other, SubModelPolicy):
            reasons.append(f"the reducer of '{one.name}' needs whole models")
    return next(filter(None, reasons), None)


def check_composition(parts: Sequence[Part]) -> None:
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


def check_needs(parts: Sequence[Part], experiment: Experiment, real: bool = False) -> None:
    """What the methods need of the experiment, and the experiment of the methods."""
    if not (policy_of(parts) or experiment.model.is_uniform):
        raise InputError(
            "model.name and model.widths give the clients different or narrow models. Add "
            "'heterofl' or 'fedrolex' to the method."
        )
    check_secrecy(parts, experiment)
    for part in parts:
        part.require(experiment, real)


def policy_of(parts: Sequence[Part]) -> SubModelPolicy | None:
    return next((part for part in parts if isinstance(part, SubModelPolicy)), None)


def in_order(parts: Sequence[Part]) -> list[Part]:
    """The sub-model policy prepares the model, the others change it, and then it is measured."""
    return sorted(parts, key=lambda one: (one.measures_only, not isinstance(one, SubModelPolicy)))


def trains_alone(part: Part) -> bool:
    return part.withholds(BACKBONE)


def has_global_head(parts: Sequence[Part], finished: bool) -> bool:
    """Whether a global model exists: as trained, or after the finishes."""
    private = any(part.withholds(f"{HEAD}weight") for part in parts)
    return not private or (finished and any(part.fits_head for part in parts))


def shared_arrays(parts: Sequence[Part], model: Mapping[str, T]) -> dict[str, T]:
    """The arrays that no part withholds."""
    guards = [part for part in parts if overrides(part, "withholds")]
    return {k: array for k, array in model.items() if not any(p.withholds(k) for p in guards)}
