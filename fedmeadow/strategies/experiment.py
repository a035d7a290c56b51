"""From plain tables to a checked experiment, the methods' own tables included."""

from collections.abc import Mapping
from typing import Any

from fedmeadow.common.config.formats import with_format_defaults
from fedmeadow.common.config.settings import (
    AUTO,
    Auto,
    Experiment,
    Model,
    flatten,
    unknown_key,
    validate,
)
from fedmeadow.common.data.kind_defaults import (
    check_fits_kind,
    with_kind_defaults,
    with_kind_options,
)
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import check_architecture, check_norm
from fedmeadow.common.models.start_defaults import with_own_weights, with_start_defaults
from fedmeadow.common.privacy.budget import Budget
from fedmeadow.common.privacy.defaults import with_private_defaults
from fedmeadow.strategies.choice import careful_options, open_keys, with_choice
from fedmeadow.strategies.registry import (
    is_method,
    make_part,
    make_parts,
    method_names,
    split_method,
)
from fedmeadow.strategies.support import check_private_experiment, check_selection

_AFTER_TRAINING = (
    *("method", "personal.mask", "log.tensorboard", "log.mlflow"),
    *("evaluate.calibrate", "evaluate.sensitivity", "evaluate.positive", "evaluate.alone"),
)


def make_settings(tables: Mapping[str, Any]) -> Experiment:
    """All but what concerns the method, for a caller who brings a Strategy."""
    defaults = Experiment()
    core = {key: value for key, value in with_format_defaults(tables).items() if not is_method(key)}
    for key in sorted(core.keys() - defaults.to_tables().keys()):
        known = [*defaults.to_flat(), *defaults.to_tables(), *method_names()]
        raise InputError(unknown_key(key, known))
    core = with_kind_defaults(core, validate(Experiment, core))
    core = with_own_weights(core, validate(Experiment, core))
    asked = validate(Experiment, core)
    core = with_start_defaults(with_private_defaults(core, asked), asked.model)
    experiment = validate(Experiment, core)
    model = experiment.model
    if model.head == "lda":
        # It sends what `lda` sends, so it takes any table's strictest `secure` and `min-count`.
        careful = {f"head-{key}": value for key, value in careful_options(tables).items()}
        own = {k: v for k, v in careful.items() if k not in core["model"]}
        experiment = experiment.changed(model=validate(Model, model.model_dump() | own, "model."))
    for name in model.names:
        check_architecture(name, experiment.data.image_size, min(model.widths))
    check_norm(model)
    check_fits_kind(experiment)
    return experiment


def make_experiment(tables: Mapping[str, Any]) -> Experiment:
    """Every default is filled in. Tables that no method in use reads are checked, then dropped."""
    tables = with_format_defaults(tables)  # the methods' tables have some too
    experiment = make_settings(tables)
    check_selection(experiment)
    options = {name: table for name, table in tables.items() if is_method(name)}
    method = "+".join(split_method(experiment.method))
    for name, table in options.items():
        make_part(name, table)
    options = with_kind_options(options, experiment)
    if not method and experiment.privacy.hides_clients:
        raise InputError(
            'method = "auto" chooses by each client\'s counts of classes, which [privacy] hides. '
            'Name a method, such as "fedavg+ccvr".'
        )
    if not method:  # any of the tables may yet be needed
        auto = validate(Auto, {"open": open_keys(tables)})
        return experiment.changed(method=AUTO, auto=auto, options=options)
    parts = make_parts(method, options)

    from fedmeadow.strategies.contract.composition import check_needs
    from fedmeadow.strategies.contract.roles import policy_of

    unassigned = not (experiment.model.is_uniform or policy_of(parts))
    if unassigned and any(part.declares.uses_proxy for part in parts):
        method = f"heterofl+{method}"  # a distillation's name alone means the whole method
        parts = make_parts(method, options)
    check_private_experiment(experiment.changed(method=method, options=options), real=False)
    check_needs(parts, experiment)
    if not any(part.declares.uses_proxy for part in parts):
        unread = make_settings({"format": experiment.format}).distill
        experiment = experiment.changed(distill=unread)
    resolved = {part.name: part.options.model_dump() for part in parts}
    options = {name: table for name, table in resolved.items() if table}
    return experiment.changed(method=method, auto=Auto(), options=options)


def decided(experiment: Experiment, method: str, settings: Mapping[str, Any]) -> Experiment:
    """An experiment of `auto`, as if its user had made these choices."""
    return make_experiment(with_choice(experiment.to_tables(), method, settings))


def training_settings(experiment: Experiment) -> dict[str, object]:
    """All that decides the checkpoint after the last round."""
    parts = make_parts(experiment.method, experiment.options)
    training = [part for part in parts if not part.declares.finish_only and part.name != "fedavg"]
    core = flatten(experiment.model_dump(exclude={"options"}))
    return {key: value for key, value in core.items() if key not in _AFTER_TRAINING} | {
        "selected for": experiment.evaluate.selects and experiment.evaluate.positive,
        "privacy budget": experiment.privacy.epsilon and Budget.of(experiment),
        "undecided": experiment.method == AUTO,
        "parts": [
            (
                part.name,
                {
                    k: v
                    for k, v in part.options.model_dump().items()
                    if k not in part.declares.finish_options
                },
            )
            for part in training
        ],
    }
