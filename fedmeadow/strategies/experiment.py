"""From plain tables to a checked experiment, the methods' own tables included."""

from collections.abc import Mapping
from typing import Any

from fedmeadow.common.config import Experiment, unknown_key, validate
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import check_architecture
from fedmeadow.strategies.registry import METHODS, make_part, make_parts, split_method


def make_experiment(tables: Mapping[str, Any]) -> Experiment:
    """Every default is filled in. Tables of methods not in use are checked, then dropped."""
    defaults = Experiment()
    options = {name: table for name, table in tables.items() if name in METHODS}
    core = {key: value for key, value in tables.items() if key not in options}
    for key in sorted(core.keys() - defaults.to_tables().keys()):
        known = [*defaults.to_flat(), *defaults.to_tables(), *METHODS]
        raise InputError(unknown_key(key, known))
    experiment = validate(Experiment, core)
    check_architecture(experiment.model.name, experiment.data.image_size)
    method = "+".join(split_method(experiment.method))
    for name, table in options.items():
        make_part(name, table)
    resolved = {part.name: part.options.model_dump() for part in make_parts(method, options)}
    return experiment.changed(method=method, options={n: t for n, t in resolved.items() if t})
