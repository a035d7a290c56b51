"""Under a frozen backbone the head trains alone, on features that were computed once."""

from weakref import WeakKeyDictionary

from fedmeadow.common.models.classifier import Classifier
from fedmeadow.common.models.examples import Examples
from fedmeadow.common.training.plan import Plan

# A model's head is kept, and with it its recorded steps.
_heads: WeakKeyDictionary[Classifier, Classifier] = WeakKeyDictionary()


def past_the_backbone(
    model: Classifier, examples: Examples, plan: Plan
) -> tuple[Classifier, Examples]:
    """Return the head alone and the examples' features, where those can stand in for both."""
    inputs_differ = examples.varies or plan.augment or plan.mixed_in
    if not (model.backbone_is_frozen and examples.features) or inputs_differ:
        return model, examples
    if model not in _heads or _heads[model].head is not model.head:
        _heads[model] = Classifier.on_features(model.head)
    alone = _heads[model]
    alone.spec = model.spec
    alone.task = model.task
    alone.power = model.power
    alone.offset = model.offset
    return alone, Examples(examples.features(), examples.labels, examples.groups)
