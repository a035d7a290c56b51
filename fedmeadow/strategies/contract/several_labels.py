"""What works where an example has several labels."""

from collections.abc import Sequence

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.strategies.contract.part import Part

# Those that take the task's own loss, and never look at a label or a softmax.
METHODS = (
    *("fedavg", "fedavgm", "fedadam", "fedprox", "fednova", "scaffold", "moon"),
    *("fedpw", "fedheal", "afl", "qfedavg", "median", "trimmed-mean"),
    *("ditto", "fedrep", "fedbabu", "heterofl", "fedrolex", "central", "local"),
)


def check_takes_several_labels(parts: Sequence[Part], experiment: Experiment) -> None:
    for part in parts:
        if part.name not in METHODS or getattr(part.options, "masked_loss", False):
            raise InputError(
                f"'{part.name}' assumes that each example is of one class, and these have several "
                f"labels. Choose the method from: {', '.join(METHODS)}."
            )
    if experiment.model.head == "lda":
        raise InputError(
            'model.head = "lda" fits one mean a class, and these examples have several labels. '
            "Leave it out."
        )
