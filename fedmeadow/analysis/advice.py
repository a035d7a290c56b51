"""The rules that `diagnose` and `auto` share. docs/guides/choosing.md explains them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedmeadow.common.config.settings import GENERATOR, Experiment
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.text import percent, size_in_words

# A measure counts from here on.
THRESHOLDS = {"label_skew": 0.2, "tail": 5.0, "domain_shift": 0.05, "size_imbalance": 4.0}
_SMALL_COHORT = 0.2
_PLAIN_SGD = {"train.lr": 0.1, "train.momentum": 0.0}
_PROBLEMS = {
    "label_skew": "Label skew: the clients' classes differ by {label_skew:.2f}, where 0 is a "
    "random deal and 1 is no class in common.",
    "tail": "A long tail: the largest class has {tail:,.0f} times the examples of the smallest.",
    "domain_shift": "Domain shift: which client holds an example explains {shift} of "
    "how the examples of one class differ.",
    "size_imbalance": "Unequal sizes: the largest client has {size_imbalance:,.0f} times the "
    "examples of the smallest.",
}
NO_PROBLEM = "The clients are alike."


@dataclass
class Advice:
    """The methods and settings to use, with what is wrong and why they help."""

    methods: list[str] = field(default_factory=list)
    settings: dict[str, float] = field(default_factory=dict)  # by dotted key
    problems: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)

    @property
    def recommended(self) -> str:
        """The methods as one value of `method`."""
        return "+".join(self.methods) or "fedavg"

    def add(self, method: str, reason: str) -> None:
        """Recommend one more method."""
        self.methods.append(method)
        self.reasons.append(f"{method}: {reason}")


def advise(
    measures: Mapping[str, Any],
    experiment: Experiment,
    large_upload: int,
    open_keys: Collection[str] = (),
    apart: bool = False,
) -> Advice:
    """Return the advice for a federation with these measures.

    Args:
        measures: By the keys of `THRESHOLDS`. The domain shift may be missing.
        experiment: The user's settings.
        large_upload: The size of CCVR's statistics if that is too much to send, or 0.
        open_keys: The dotted keys that the user left to their defaults.
        apart: Whether the clients hold different sources, which stands in for a domain shift.
    """
    found = [key for key, least in THRESHOLDS.items() if measures.get(key, 0) >= least]
    skewed = "label_skew" in found
    tailed = "tail" in found
    shifted = "domain_shift" in found or apart
    shift = percent(measures.get("domain_shift"), 0)
    advice = Advice(problems=[_PROBLEMS[key].format(**measures, shift=shift) for key in found])
    if not experiment.model.is_uniform:
        advice.problems.append("Unequal hardware: the clients train different or narrow models.")
        advice.add("heterofl", "each client trains only the model that it can run.")
        if experiment.distill.proxy not in ("", GENERATOR):
            advice.add("fedfd+feddf", "with proxy examples, the small models teach the large one.")
    if shifted and not (skewed or "size_imbalance" in found):
        advice.add("fedpw", "it gives more say to the domains that the shared model fails.")
    elif shifted:
        cause = "label skew" if skewed else "clients of very different sizes"
        advice.reasons.append(
            f"Not fedpw, despite the domain shift: we have no gain to show for it with {cause} too."
        )
    if (skewed or tailed) and experiment.model.is_pretrained:
        advice.add("lda", "it refits the biased head, and suits pre-trained features.")
    elif (skewed or tailed) and large_upload:
        size = size_in_words(large_upload)
        advice.add("lda", f"it refits the biased head. ccvr would upload {size} from each client.")
    elif skewed or tailed:
        advice.add(
            "ccvr", "unequal classes bias the head most, and it refits the head after training."
        )
    elif modality_named(experiment.data.kind).settings.brings_weights:
        advice.add("lda", "on a text encoder's features, the closed-form head needs no tuning.")
    # A tail that the data has of itself is in its test set too, and its rare classes matter.
    if skewed and tailed and experiment.partition.imbalance == 1:
        advice.reasons.append(
            "Not prior, despite the label skew: it scores higher by missing the rare classes."
        )
    elif skewed:
        advice.add("prior", "it gives each client a model for its own classes, without training.")
    if not advice.methods:
        advice.add("fedavg", "nothing was found that another method mends.")
    if skewed and _may_drop_momentum(experiment, open_keys):
        advice.settings |= _PLAIN_SGD
        advice.reasons.append(
            "train.momentum = 0 and train.lr = 0.1: with momentum, the few skewed clients of a "
            "round pull the model too far their own way."
        )
    return advice


def _may_drop_momentum(experiment: Experiment, open_keys: Collection[str]) -> bool:
    model = experiment.model
    train = experiment.train
    as_measured = model.is_uniform and not model.is_pretrained and train.optimiser == "sgd"
    return as_measured and train.fraction <= _SMALL_COHORT and _PLAIN_SGD.keys() <= set(open_keys)
