"""The probabilities of a balanced head, put back to the rates at which the classes occur."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from fedmeadow.common.arrays import Array
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.contract.part import Part


@runtime_checkable
class EstimatesCounts(Protocol):
    """A finish that learns the counts of classes with noise, where a budget hides the true ones."""

    estimated_counts: Array | None


def decision_for(
    federation: FederationInfo, balancers: Sequence[Part], caveat: Callable[[str], None]
) -> Decision:
    """Return the decision of a finished model, whose head the `balancers` have balanced."""
    experiment = federation.experiment
    is_closed_form_start = experiment.model.head == "lda" and not experiment.rounds
    if not (balancers or is_closed_form_start):
        return federation.decision
    if experiment.evaluate.calibrate:  # it fits the logits themselves to the mix of classes
        return federation.decision
    counts = federation.class_counts("train")
    for part in balancers:
        if isinstance(part, EstimatesCounts) and part.estimated_counts is not None:
            counts = part.estimated_counts
    if not counts.any():
        caveat(
            "The probabilities are those of equally frequent classes, since the privacy budget "
            "hides the true counts. The finish 'lda' estimates them."
        )
    return federation.decision.for_balanced_head(counts)
