"""Under a privacy budget, the experiment declares what is otherwise found in the data.

The classes, the task and the form of the inputs reach the server and the model file without noise,
so no example may have a say in them.
"""

import json

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.data.groups.choose import LOOKS_LIKE_A_GROUP
from fedmeadow.common.errors import InputError, PrivacyError
from fedmeadow.common.federation.pool import Pool, load_pool
from fedmeadow.common.modalities.registry import modality_named
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.notices import Notices, Severity
from fedmeadow.common.tasks.registry import DEFAULT_TASK, asked_targets, asked_task

_DEALT_BLINDLY = ("auto", "iid", "dirichlet", "domains", "column")


def missing_keys(experiment: Experiment) -> list[str]:
    """Return the keys that a budget needs and the experiment has not set."""
    data = experiment.data
    missing = ["data.classes"] if asked_targets(data).has_classes and not data.classes else []
    return missing + modality_named(data.kind).settings.undeclared(data)


def ask_for_keys(experiment: Experiment) -> str:
    """Return a refusal that names the missing keys, and says nothing of the data."""
    return (
        f"With privacy.epsilon, set {' and '.join(missing_keys(experiment))} in the experiment. "
        "What is found in the data is sent and stored without noise, and one example can change it."
    )


def values_to_paste(experiment: Experiment, pool: Pool) -> str:
    """Return the keys as the data has them. They are for its owner's eyes alone."""
    data = experiment.data
    spec = pool.spec
    values: dict[str, object] = {}
    if pool.targets.has_classes:
        values["data.classes"] = list(spec.classes)
    if spec.task != asked_targets(data).task:
        values["data.task"] = spec.task
    values |= pool.pooled.declarations(experiment)
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    return "\n".join(["If what this data has is no secret, set:", *lines])


def load_declared_pool(
    experiment: Experiment, spec: ModelSpec | None = None, whole: bool = True
) -> Pool:
    """Load the pool as `load_pool` does, with a spec that follows from the experiment alone."""
    if missing_keys(experiment):
        raise PrivacyError(ask_for_keys(experiment))
    data = experiment.data.changed(task=asked_task(experiment.data) or DEFAULT_TASK)
    declared = modality_named(data.kind).settings.as_declared(experiment.changed(data=data))
    pool = load_pool(declared, spec, whole)
    pool.pooled.check_budget(data)
    if experiment.privacy.unit == "example":
        _check_groups_are_settled(pool)
    return pool


def load_simulated_pool(experiment: Experiment) -> Pool:
    """Load a simulation's declared pool. Its user has the data, and so is shown its values."""
    _check_dealt_blindly(experiment)
    if missing_keys(experiment):
        found = values_to_paste(experiment, load_pool(experiment))
        raise PrivacyError(f"{ask_for_keys(experiment)} {found}")
    return load_declared_pool(experiment)


def _check_groups_are_settled(pool: Pool) -> None:
    """Refuse whatever `data.strict` says, since at a real site that is the server's choice."""
    doubts = [note for note in pool.notices.texts() if LOOKS_LIKE_A_GROUP in note]
    found = Notices()
    pool.pooled.check_groups(False, found)
    doubts += found.texts(Severity.CAVEAT)
    if doubts:
        raise InputError(
            f"{doubts[0]} With privacy.epsilon that must be settled, or epsilon would be a single "
            "example's and not a patient's."
        )


def _check_dealt_blindly(experiment: Experiment) -> None:
    partition = experiment.partition
    has_quotas = {
        f'partition.scheme = "{partition.scheme}"': partition.scheme not in _DEALT_BLINDLY,
        "partition.imbalance": partition.imbalance != 1,
        "partition.min-samples": partition.min_samples > 1 and partition.scheme != "column",
        "data.limit": experiment.data.limit > 0,
    }
    refused = [key for key, is_set in has_quotas.items() if is_set]
    if refused:
        raise PrivacyError(
            f"{refused[0]} cannot be used with privacy.epsilon, except on built-in data: it fills "
            "quotas, so one example would decide where others go. Leave it out."
        )
