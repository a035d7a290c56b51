"""What may run under `privacy.epsilon`. The server checks it, and so does every site."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import PrivacyError
from fedmeadow.common.privacy.budget import Budget

_NO_MIN_COUNT = "one example could then move a whole class into the sums. The noise hides it anyway"
_WITH_EITHER_UNIT = ("fedavg", "fedprox", "fedavgm", "fedadam", "fedbabu", "ditto", "lda")
_NEEDS_UNIT = {
    "example": (
        ("median", "trimmed-mean", "fedheal"),
        "it reads single updates, and the noise is only on their sum",
    ),
    "client": (
        ("balanced-softmax", "class-weights", "fedlc", "fedrod", "moon"),
        "an example's gradient would depend on the client's other examples",
    ),
}
_UNCOUNTED = {
    ("ccvr", "creff"): "it sends statistics of each class without noise; 'lda' has a private form",
    ("qfedavg", "afl", "fedpw"): "it weighs clients by losses that they would send without noise",
    ("scaffold",): "it sends control variates without noise",
    ("fednova",): "it weighs clients by their steps, which they do not report",
    ("prior", "fedloge", "fedetf"): "it needs counts of classes, which are withheld",
    ("heterofl", "fedrolex", "fedfd"): "sub-models need BatchNorm statistics, which are withheld",
    ("feddf", "fedmd"): "distillation reads each client's own model or logits",
    ("alignment", "diagnostics"): "it measures each client's data without noise",
    ("fedrep", "local"): "its only scores are those of the clients' own models, which are withheld",
    ("central",): "it pools the clients' data",
}


def check_private_experiment(experiment: Experiment) -> None:
    privacy = experiment.privacy
    model = experiment.model
    asked = experiment.evaluate
    if not privacy.epsilon:
        return
    methods = {name: experiment.options.get(name, {}) for name in experiment.method.split("+")}
    check_private_methods(methods, privacy.unit)
    if not (experiment.rounds or Budget.of(experiment).heads):
        raise PrivacyError(
            'privacy.epsilon has nothing to spend on: with rounds = 0, set method = "lda".'
        )
    wishes = {
        "evaluate.calibrate": asked.calibrate,
        "evaluate.sensitivity": asked.sensitivity,
        "evaluate.select": asked.selects,
    }
    for key in (key for key, wished in wishes.items() if wished):
        raise _refusal(key, "the validation examples would shape the model, with no noise")
    if asked.alone:
        raise _refusal("evaluate.alone", "it reports on models that were trained with no noise")
    if model.head == "lda" and model.head_min_count > 1:
        raise _refusal("model.head-min-count", _NO_MIN_COUNT)


def check_private_methods(methods: Mapping[str, Mapping[str, Any]], unit: str) -> None:
    """By name, with their options."""
    for name, options in methods.items():
        for what, reason in _objections(name, options, unit):
            raise _refusal(what, reason)


def _objections(name: str, options: Mapping[str, Any], unit: str) -> Iterator[tuple[str, str]]:
    if options.get("min-count", 0) > 1 and name == "lda":
        yield "lda.min-count", _NO_MIN_COUNT
    if options.get("transform", "none") != "none" and name == "lda":
        yield "lda.transform", "the private head centres and scales the features in its own way"
    if name in (*_WITH_EITHER_UNIT, *_NEEDS_UNIT[unit][0]):
        return
    for needed, (names, reason) in _NEEDS_UNIT.items():
        if name in names:
            yield f"'{name}'", f'{reason}. It needs privacy.unit = "{needed}"'
    known = (reason for names, reason in _UNCOUNTED.items() if name in names)
    yield f"'{name}'", next(known, "what it sends has not been accounted for")


def _refusal(what: str, reason: str) -> PrivacyError:
    return PrivacyError(f"{what} cannot be used with privacy.epsilon: {reason}.")
