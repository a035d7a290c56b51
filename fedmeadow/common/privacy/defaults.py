"""What `privacy.epsilon` changes among the defaults."""

from collections.abc import Mapping
from typing import Any

from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.models.spec import IMAGE_SIZES


def with_private_defaults(tables: Mapping[str, Any], asked: Experiment) -> dict[str, Any]:
    """`tables` are valid already, and `asked` is what they say. Every key that they set stays."""
    if not asked.privacy.epsilon:
        return dict(tables)
    model: dict[str, Any] = {}
    if asked.model.pretrained:
        model["tune"] = "head"  # the noise grows with the number of weights that train
    elif all(name in IMAGE_SIZES and name != "cnn" for name in asked.model.names):
        model["norm"] = "group"  # a BatchNorm that is frozen from the start normalises nothing
    return {
        "method": "fedavg" if asked.rounds else "lda",
        **tables,
        "model": model | tables.get("model", {}),
        "train": {"freeze-norm": True, "clip": 0.0} | tables.get("train", {}),
    }
