"""The keys that Flower's Strategies and examples put into a round's config, in our own terms."""

import json
from collections.abc import Mapping
from typing import Any

from fedmeadow.common.config.settings import Train, validate
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol.messages import ROUND_SETTINGS
from fedmeadow.strategies.contract.composition import check_composition
from fedmeadow.strategies.registry import make_part, parts_from_json, parts_to_json

_PROXIMAL_MU = "proximal-mu"  # as Flower's FedProx sends it
# Flower's examples also use these names for the keys of [train].
_SYNONYMS = {"learning-rate": "lr", "local-epochs": "epochs"}


def read_round_config(train: Train, parts: str, config: Mapping[str, Any]) -> tuple[str, str]:
    """Return a training request's `parts` and `settings`, with the keys of `config` applied.

    Raises:
        InputError: A key would be ignored, or cannot be applied.
    """
    settings = {}
    for key, value in config.items():
        if key.replace("_", "-") == _PROXIMAL_MU:
            parts = _with_fedprox(parts, value)
        else:
            settings[key] = value
    return parts, json.dumps(_round_settings(train, settings))


def _with_fedprox(parts_json: str, mu: object) -> str:
    """The term travels as our own method, so a site's --methods decides whether it may run."""
    try:
        parts = [*parts_from_json(parts_json), make_part("fedprox", {"mu": mu})]
        check_composition(parts)
    except InputError as error:
        raise InputError(f"'{_PROXIMAL_MU}' cannot be applied. {error}") from None
    return parts_to_json(parts)


def _round_settings(train: Train, added: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in added.items():
        dashed = key.replace("_", "-")
        name = _SYNONYMS.get(dashed, dashed)
        if name not in ROUND_SETTINGS:
            known = ", ".join([*ROUND_SETTINGS, _PROXIMAL_MU])
            raise InputError(
                f"FedMeadow's clients would ignore '{key}' in the config of a round. They take "
                f"{known}. All else about their training is set in the experiment."
            )
        if name in settings:
            raise InputError(f"'{key}' sets {name} a second time in the config of a round.")
        try:
            validate(Train, train.model_dump() | {name: value}, "train.")
        except InputError as error:
            raise InputError(f"'{key}' cannot be applied. {error}") from None
        settings[name] = value
    return settings
