"""The rules that `diagnose` and `auto` share. docs/guides/choosing.md explains them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fedmeadow.common.config.settings import CLOSED_FORM, GENERATOR, PLAIN, Experiment
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.text import percent, size_in_words
from fedmeadow.strategies.defaults import closed_form_method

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
_FAIR = "fedpw"
_PERSONAL = "prior"
_FROM_DRAWS = "ccvr"
_BY_TRIAL = "its head scored best on held-out training examples."


@dataclass
class Advice:
    """The methods and settings to use, with what is wrong and why they help.

    Attributes:
        methods: Why each method is used, by its name, in the order of `method`.
        settings: Other keys to set, by dotted key.
        problems: What is wrong with the federation.
        remarks: Why those keys are set, and why a method is not used.
        head: The one of the methods that fits the head, if any does.
        heads: The methods whose heads are worth a trial, in the order in which they finish.
    """

    methods: dict[str, str] = field(default_factory=dict)
    settings: dict[str, float] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    head: str = ""
    heads: list[str] = field(default_factory=list)

    @property
    def recommended(self) -> str:
        """The methods as one value of `method`."""
        return "+".join(self.methods) or PLAIN

    @property
    def reasons(self) -> list[str]:
        """The sentences that explain it."""
        methods = self.methods or {PLAIN: "nothing was found that another method mends."}
        return [*(f"{name}: {reason}" for name, reason in methods.items()), *self.remarks]

    def add(self, method: str, reason: str) -> None:
        """Recommend one more method."""
        self.methods[method] = reason

    def with_head(self, head: str) -> Self:
        """Return it with the head that a trial chose. Without one, the trained head stays."""
        if head == self.head:
            return self
        methods = {name: reason for name, reason in self.methods.items() if name != self.head}
        if head:
            methods[head] = _BY_TRIAL
        if _PERSONAL in methods:  # it comes last
            methods[_PERSONAL] = methods.pop(_PERSONAL)
        return replace(self, methods=methods, head=head)

    def completes(self, method: str) -> tuple[str, list[str]]:
        """Return a method that was chosen by counts alone with the remedy for a domain shift.

        It stays as it is unless this advice has that remedy. The list has the reason for a change.
        """
        if _FAIR not in self.methods or _FAIR in method.split("+"):
            return method, []
        return f"{_FAIR}+{method}".removesuffix(f"+{PLAIN}"), [f"{_FAIR}: {self.methods[_FAIR]}"]


def advise(
    measures: Mapping[str, Any],
    experiment: Experiment,
    large_upload: int,
    open_keys: Collection[str] = (),
    apart: bool = False,
) -> Advice:
    """Return the advice for a federation with these measures.

    Args:
        measures: By the keys of `THRESHOLDS`. The domain shift may be missing, and under
            secure sums all but the tail are.
        experiment: The user's settings.
        large_upload: The size of CCVR's statistics if that is too much to send, or 0.
        open_keys: The dotted keys that the user left to their defaults.
        apart: Whether the clients hold different sources, which stands in for a domain shift.
    """
    found = [key for key, least in THRESHOLDS.items() if measures.get(key, 0) >= least]
    skewed = "label_skew" in found
    tailed = "tail" in found
    can_weigh_clients = experiment.rounds > 0 and not experiment.privacy.secure
    shifted = can_weigh_clients and ("domain_shift" in found or apart)
    shift = percent(measures.get("domain_shift"), 0)
    advice = Advice(problems=[_PROBLEMS[key].format(**measures, shift=shift) for key in found])
    if not experiment.model.is_uniform:
        advice.problems.append("Unequal hardware: the clients train different or narrow models.")
        advice.add("heterofl", "each client trains only the model that it can run.")
        if experiment.distill.proxy not in ("", GENERATOR):
            advice.add("fedfd+feddf", "with proxy examples, the small models teach the large one.")
    if shifted and not (skewed or "size_imbalance" in found):
        advice.add(_FAIR, "it gives more say to the domains that the shared model fails.")
    elif shifted:
        cause = "label skew" if skewed else "clients of very different sizes"
        advice.remarks.append(
            f"Not fedpw, despite the domain shift: we have no gain to show for it with {cause} too."
        )
    is_skew_hidden = "label_skew" not in measures
    if is_skew_hidden:
        advice.problems.append("Secure sums hide how the clients' classes differ.")
    _advise_head(advice, experiment, skewed or tailed or is_skew_hidden, large_upload)
    # A tail that the data has of itself is in its test set too, and its rare classes matter.
    if skewed and tailed and experiment.partition.imbalance == 1:
        advice.remarks.append(
            "Not prior, despite the label skew: it scores higher by missing the rare classes."
        )
    elif skewed:
        advice.add(_PERSONAL, "it gives each client a model for its own classes, without training.")
    if skewed and _may_drop_momentum(experiment, open_keys):
        advice.settings |= _PLAIN_SGD
        advice.remarks.append(
            "train.momentum = 0 and train.lr = 0.1: with momentum, the few skewed clients of a "
            "round pull the model too far their own way."
        )
    return advice


def _advise_head(
    advice: Advice, experiment: Experiment, is_biased: bool, large_upload: int
) -> None:
    """Add the head that suits the experiment, and list those that a trial should score."""
    if not experiment.rounds:
        advice.head = closed_form_method(experiment)
        advice.heads = [advice.head]
        advice.settings["rounds"] = 0
        advice.add(advice.head, "it fits the head from sums, so the clients' mix does not matter.")
        return
    is_pretrained = experiment.model.is_pretrained
    advice.heads = [CLOSED_FORM] if is_pretrained or large_upload else [_FROM_DRAWS, CLOSED_FORM]
    if is_biased and is_pretrained:
        reason = "it refits the biased head, and suits pre-trained features."
    elif is_biased and large_upload:
        size = size_in_words(large_upload)
        reason = f"it refits the biased head. ccvr would upload {size} from each client."
    elif is_biased:
        reason = "unequal classes bias the head most, and it refits the head after training."
    elif modality_named(experiment.data.kind).settings.brings_weights:
        reason = "on a text encoder's features, the closed-form head needs no tuning."
    else:
        return
    advice.head = advice.heads[0]
    advice.add(advice.head, reason)


def _may_drop_momentum(experiment: Experiment, open_keys: Collection[str]) -> bool:
    model = experiment.model
    train = experiment.train
    trains_with_sgd = experiment.rounds > 0 and train.optimiser == "sgd"
    as_measured = model.is_uniform and not model.is_pretrained and trains_with_sgd
    return as_measured and train.fraction <= _SMALL_COHORT and _PLAIN_SGD.keys() <= set(open_keys)
