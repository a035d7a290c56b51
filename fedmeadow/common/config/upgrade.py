"""What earlier releases stored, brought to today's form as it is opened.

An experiment's `format` chooses its defaults, so that a stored file gives the same model.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.config.table import Tables, beneath
from fedmeadow.common.errors import InputError

# What a key meant before it had another default, or before it existed.
_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    "data": {"strict": False, "window": "full"},
    "distill": {"batch-size": 64, "widths": "widest", "shift": 0, "clip": 0.0},
    "fedfd": {"weight": 10.0, "size-power": 0.0, "projection-rate": 1.0},
    "fedpw": {"mask-rate": 0.8, "consensus": "product", "size-power": 0.0},
}
# Format 1 has these too.
_OF_FORMAT_2: dict[str, dict[str, Any]] = {
    # The size and the window are these, whatever the start had.
    "data": {"dicom-rules": 1, "resize": "stretch", "window": "auto", "only-listed": True},
    "model": {
        "features": "last",
        "max-tokens": 256,
        "pooling": "first-or-mean",
        "pretrained": False,
    },
    "partition": {"scheme": "dirichlet"},
    "train": {"cuda-graphs": False, "winograd": False},
    "auto": {"held-out": 0.0},
}
# Formats 1 and 2 wrote out these values although nobody chose them. From format 3 on, they would
# send a class of one patient in the clear, or hide a class from a site. So they are read as the
# values that leave the choice open.
_UNCHOSEN: dict[str, tuple[object, object]] = {
    "ccvr.secure": (False, "auto"),
    "ccvr.min-count": (1, 0),
    "lda.secure": (False, "auto"),
    "lda.min-count": (1, 0),
    "model.head-secure": (False, "auto"),
    "model.head-min-count": (1, 0),
    "personal.mask": (True, "auto"),
}
# Beside those, what was chosen and has another name now.
_RESPELT: dict[str, tuple[object, object]] = _UNCHOSEN | {"train.winograd": (True, "tiles")}


def with_format_defaults(tables: Mapping[str, Any]) -> Tables:
    """Fill in the defaults of an earlier format, and give its values today's spelling."""
    filled = dict(tables)
    for version, defaults in ((1, _OF_FORMAT_1), (2, _OF_FORMAT_2)):
        if tables.get("format") in range(1, version + 1):
            filled = beneath(filled, defaults)
    for dotted in _RESPELT:
        name, key = dotted.split(".")
        table = filled.get(name)
        if isinstance(table, dict) and key in table:
            filled[name] = table | {key: _upgraded(dotted, table[key], tables.get("format"))}
    return filled


def with_earlier_floor(tables: Tables, asked: Experiment) -> Tables:
    """Add the `min-count` that a table had by default before format 3, once its kind is known."""
    is_table = tables.get("data", {}).get("kind") == "table"
    if not is_table or asked.format not in (1, 2) or asked.privacy.hides_clients:
        return tables
    return beneath(tables, {"lda": {"min-count": FLOOR}, "ccvr": {"min-count": FLOOR}})


def check_overrides(file: Path, version: object, overrides: Mapping[str, Any]) -> None:
    """Refuse a value that the file's format would take for one that nobody chose."""
    for key, value in overrides.items():
        meant = _upgraded(key, value, overrides.get("format", version))
        if key in _UNCHOSEN and meant is not value:
            raise InputError(
                f"{file} has format {version}, in which this value of {key} stands for the "
                "default. To choose it, set format = 3 too."
            )


def upgraded_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings, by dotted key, with their values in today's spelling."""
    version = settings.get("format")
    return {key: _upgraded(key, value, version) for key, value in settings.items()}


def _upgraded(key: str, value: object, version: object) -> object:
    if version not in (1, 2) or key not in _RESPELT:
        return value
    written, meant = _RESPELT[key]
    return meant if type(value) is type(written) and value == written else value
