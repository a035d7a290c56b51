"""The validation data on which a comparison chooses among settings."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedmeadow.analysis.ranking import is_tuning_key
from fedmeadow.common.config.data_table import BUILT_IN
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError
from fedmeadow.strategies.experiment import make_settings

_SHARE = 0.15


def default_validation(
    tables: Mapping[str, Any], varied: Iterable[str], out: Path, real: bool
) -> dict[str, float]:
    """Return the override that holds validation data out, or nothing where none is needed.

    `tables` are those of one of the comparison's runs. A comparison that goes on keeps the share
    with which it began, since its rows must all train on the same examples.
    """
    data = tables.get("data", {})
    if not isinstance(data, dict) or "validation" in data:
        return {}
    for config in sorted(out.glob("*/seed-*/config.toml")):
        with suppress(InputError, KeyError):  # a damaged run is named when its row is read
            return {"data.validation": read_tables(config, {})["data"]["validation"]}
    if not any(map(is_tuning_key, varied)):
        return {}
    # A server cannot see whether every site has a validation split.
    if not real and "data.source" not in varied and _has_validation_split(tables):
        return {}
    return {"data.validation": _SHARE}


def _has_validation_split(tables: Mapping[str, Any]) -> bool:
    experiment = make_settings(tables)
    if set(experiment.data.sources) <= set(BUILT_IN):  # none has one, and reading may download
        return False

    from fedmeadow.common.federation.pool import load_pool  # loads PyTorch

    spans = load_pool(experiment).validation_spans
    return any(span.stop > span.start for span in spans)
