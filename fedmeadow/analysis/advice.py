"""From a probe's measures to a method. docs/diagnosis.md gives the evidence for each rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedmeadow.common.config.settings import GENERATOR, Experiment
from fedmeadow.common.text import percent, size_in_words

# A measure counts from here on.
THRESHOLDS = {"label_skew": 0.2, "tail": 5.0, "domain_shift": 0.05, "size_imbalance": 4.0}
NO_PROBLEM = "The clients are alike."


@dataclass
class Advice:
    methods: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)

    @property
    def recommended(self) -> str:
        return "+".join(self.methods) or "fedavg"

    def add(self, method: str, reason: str) -> None:
        self.methods.append(method)
        self.reasons.append(f"{method}: {reason}")


def advise(measures: Mapping[str, Any], experiment: Experiment, large_upload: int) -> Advice:
    """`large_upload` is the size of CCVR's statistics if that is too much to send, or 0."""
    skewed, tailed, shifted, uneven = (measures[key] >= at for key, at in THRESHOLDS.items())
    advice = Advice(problems=_problems(measures, experiment))
    if not experiment.model.is_uniform:
        advice.add("heterofl", "each client trains only the model that it can run.")
        if experiment.distill.proxy not in ("", GENERATOR):
            advice.add("fedfd+feddf", "with proxy images, the small models teach the large one.")
    if shifted and not (skewed or uneven):
        advice.add("fedpw", "it gives more say to the domains that the shared model fails.")
    elif shifted:
        cause = "label skew" if skewed else "clients of very different sizes"
        advice.reasons.append(f"Not fedpw, despite the domain shift: it did not help with {cause}.")
    if (skewed or tailed) and experiment.model.pretrained:
        advice.add("lda", "it refits the biased head, and suits pre-trained features.")
    elif (skewed or tailed) and large_upload:
        size = size_in_words(large_upload)
        advice.add("lda", f"it refits the biased head. ccvr would upload {size} from each client.")
    elif skewed or tailed:
        advice.add(
            "ccvr", "unequal classes bias the head most, and it refits the head after training."
        )
    if skewed:
        advice.add("prior", "it gives each client a model for its own classes, without training.")
    if not advice.methods:
        advice.add("fedavg", "nothing was found that another method mends.")
    return advice


def _problems(measures: Mapping[str, Any], experiment: Experiment) -> list[str]:
    said = {
        "label_skew": f"Label skew: the clients' classes differ by {measures['label_skew']:.2f}, "
        "where 0 is a random deal and 1 is no class in common.",
        "tail": f"A long tail: the largest class has {measures['tail']:,.0f} times the examples of "
        "the smallest.",
        "domain_shift": "Domain shift: which client holds an image explains "
        f"{percent(measures['domain_shift'], 0)} of how the images of one class differ.",
        "size_imbalance": "Unequal sizes: the largest client has "
        f"{measures['size_imbalance']:,.0f} times the examples of the smallest.",
    }
    problems = [said[key] for key, at in THRESHOLDS.items() if measures[key] >= at]
    if not experiment.model.is_uniform:
        problems.append("Unequal hardware: the clients train different or narrow models.")
    return problems
