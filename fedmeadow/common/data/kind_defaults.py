"""What the kind of the data changes among the defaults, and what it rules out."""

from collections.abc import Mapping
from typing import Any

from fedmeadow.common.config.data_table import HUB, KINDS, Kind
from fedmeadow.common.config.formats import with_format_defaults
from fedmeadow.common.config.privacy_table import FLOOR
from fedmeadow.common.config.settings import Experiment, flatten
from fedmeadow.common.data.kinds import kind_of
from fedmeadow.common.data.reading import NONE, Reading
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.spec import kind_taken_by

TEXT_ENCODER = f"{HUB}sentence-transformers/all-MiniLM-L6-v2"
TEXT_ROUNDS = 10
_REFITS = {"lda", "ccvr"}  # they discard a trained head
_TEXT_RATES = {"head": 1e-3, "lora": 1e-3, "all": 3e-5}  # of AdamW
_MODELS = {
    "images": "cnn, resnet18 or the like",
    "table": "linear or mlp",
    "text": "hf:OWNER/NAME",
}
# Keys that mean something for one kind alone.
_ONLY_FOR = {
    "images": (
        *("data.image-size", "data.augment", "data.resize", "data.window"),
        *("model.mean", "model.std"),
    ),
    "table": (
        "data.category-columns",
        "data.number-columns",
        "data.columns",
        "data.missing",
        "data.decimal",
    ),
    "text": ("model.max-tokens", "model.lora-rank", "model.pooling", "model.prompt"),
}


def with_kind_defaults(tables: Mapping[str, Any], given: Experiment) -> dict[str, Any]:
    """`tables` are valid already, and `given` is what they say. Every key that they set stays."""
    kind = _choose_kind(given, named="name" in tables.get("model", {}))
    if kind == "images":
        return dict(tables)
    defaults = _of_a_table(given) if kind == "table" else _of_texts(tables)
    filled = {
        key: value | tables.get(key, {}) if isinstance(value, dict) else tables.get(key, value)
        for key, value in defaults.items()
    }
    return {**tables, **filled, "data": tables.get("data", {}) | {"kind": kind}}


def with_kind_options(options: Mapping[str, Any], experiment: Experiment) -> dict[str, Any]:
    """The methods' own tables, likewise."""
    if experiment.data.kind != "table":
        return dict(options)
    careful = {}
    if experiment.format < 3 and not experiment.privacy.hides_clients:
        careful["min-count"] = FLOOR  # the default that such a run's config.toml holds
    # A few hundred rows are too few for the covariance of all features.
    defaults = {"lda": careful | {"shrinkage": 1.0}, "ccvr": careful}
    return {**options} | {name: own | options.get(name, {}) for name, own in defaults.items()}


def _choose_kind(given: Experiment, named: bool) -> Kind:
    """By the first source. Where that says nothing, as on a server, by the other settings."""
    data = given.data
    if data.kind != "auto":
        return data.kind
    taken = kind_taken_by(given.model.names[0]) if named else None
    if taken in ("table", "text"):
        return taken
    if data.text_column not in ("", NONE):
        return "text"
    return "table" if data.columns else kind_of(data.sources[0], Reading(data, given.format == 1))


def _of_a_table(given: Experiment) -> dict[str, Any]:
    """A few hundred rows need the high rate, and many need the decay and the falling schedule."""
    train = {"batch-size": 32, "precision": "fp32", "schedule": "cosine", "weight-decay": 0.005}
    rate = {"lr": 0.05} if given.train.optimiser == "sgd" else {}
    method = "fedavg" if given.privacy.epsilon else "fedavg+lda"  # a head would halve the budget
    return {"method": method, "rounds": 20, "model": {"name": "mlp"}, "train": train | rate}


def _of_texts(tables: Mapping[str, Any]) -> dict[str, Any]:
    tune = tables.get("model", {}).get("tune", "head")
    asked = tables.get("train", {})
    train: dict[str, Any] = {"batch-size": 32, "precision": "fp32" if tune == "head" else "auto"}
    if asked.get("optimiser", "adamw") == "adamw":
        train |= {"optimiser": "adamw", "lr": _TEXT_RATES[tune]}
    method = tables.get("method", "lda" if tune == "head" and not tables.get("rounds") else None)
    acting = set(str(method).split("+")) - {"fedavg", "prior"}
    one_shot = tune == "head" and acting and acting <= _REFITS
    return {
        "method": method or ("fedavg" if tune == "head" else "fedavg+lda"),
        "rounds": 0 if one_shot else TEXT_ROUNDS,
        "model": {"name": TEXT_ENCODER, "tune": "head"}
        | ({} if tune == "head" else {"head": "lda"}),
        "train": train,
    }


def check_fits_kind(experiment: Experiment) -> None:
    kind = experiment.data.kind.replace("auto", "images")
    model = experiment.model
    train = experiment.train
    for name in model.names:
        taken = kind_taken_by(name) or ("images" if kind == "text" else kind)
        if taken != kind:
            raise InputError(
                f"model.name = '{name}' does not take {KINDS[kind]}. Choose {_MODELS[kind]}, or "
                "set data.kind to what the data is."
            )
    asked = experiment.to_flat()
    usual = Experiment().to_flat()
    # A config.toml of format 2 has that format's defaults written out, whatever its kind of data.
    earlier = usual | flatten(with_format_defaults({"format": 2}))
    for other, keys in _ONLY_FOR.items():
        changed = [key for key in keys if asked[key] not in (usual[key], earlier[key])]
        # While the kind is open, the sites may yet say what they hold.
        if changed and other != kind and experiment.data.kind != "auto":
            raise InputError(f"{changed[0]} is for {KINDS[other]}, and this is for {KINDS[kind]}.")
    refused = {
        'model.tune = "lora" adapts a text encoder': model.tune == "lora" and kind != "text",
        "model.pretrained is for images: a table's weights fit only the columns that they were "
        "trained on, and a text encoder is pre-trained as it is": kind != "images"
        and model.pretrained
        and (kind == "table" or model.pretrained is not True),
        "model.name lists several text encoders, and a run takes one": kind == "text"
        and len(set(model.names)) > 1,
        "train.batch-clients and train.cuda-graphs need texts of one length": kind == "text"
        and (train.batch_clients > 1 or train.cuda_graphs is True),
    }
    for reason in (reason for reason, applies in refused.items() if applies):
        raise InputError(f"{reason}. Leave that out.")
    if kind == "table" and experiment.privacy.hides_clients and not experiment.data.columns:
        raise InputError(
            "Under privacy.secure and privacy.epsilon no client may report the categories and "
            "sums of its columns, from which a table's encoding is made. Give each column's range "
            "or categories in data.columns."
        )
