"""The arrays that a method's `keeps_local` names. They rest in that method's private state."""

from collections.abc import Mapping

from fedmeadow.common.arrays import nest, unnest
from fedmeadow.common.models.classifier import to_arrays, to_tensors
from fedmeadow.strategies.contract.part import Part, overrides
from fedmeadow.strategies.contract.views import Local

_KEPT = "kept-local/"


def restore_kept(views: Mapping[Part, Local]) -> None:
    """Put the client's own values into its model, in place of those that it was sent."""
    for part, view in views.items():
        if overrides(part, "keeps_local"):
            view.model.load_state_dict(to_tensors(unnest(_KEPT, view.private)), strict=False)


def store_kept(views: Mapping[Part, Local]) -> None:
    """Put the values that training has left into the private state."""
    for part, view in views.items():
        if overrides(part, "keeps_local"):
            tensors = view.model.state_dict()
            kept = {name: tensors[name] for name in part.keeps_local(tensors.keys())}
            view.private.update(nest(_KEPT, to_arrays(kept)))
